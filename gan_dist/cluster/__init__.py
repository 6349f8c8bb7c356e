"""Ranks, devices and collectives: one process, Horovod, MPI or tf.distribute."""
