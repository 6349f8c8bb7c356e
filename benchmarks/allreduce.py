"""On each rank of a launcher: time the bare all-reduce at several sizes, and print bytes and median seconds."""

import statistics
import time

import tensorflow as tf

from gan_dist.distributed.cluster import join

cluster = join.current()
for size in (2**6, 2**18, 2**19, 2**20):  # between the first two, the shaper lets a message through as one burst
    tensor, seconds = tf.ones(size), []
    for _ in range(15):
        began = time.perf_counter()
        cluster.allreduce(tensor)
        seconds.append(time.perf_counter() - began)
    if cluster.is_chief:
        print(f"allreduce {4 * size} {statistics.median(seconds)}", flush=True)
