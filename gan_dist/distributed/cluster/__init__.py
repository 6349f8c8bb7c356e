"""Rank, size and collectives, with one file per back end: a single process, Horovod, MPI or tf.distribute."""
