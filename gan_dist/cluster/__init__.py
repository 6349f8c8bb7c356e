"""Rank, size and collectives, a file a back end: one process, Horovod, MPI or tf.distribute."""
