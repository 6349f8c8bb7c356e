"""Each wrapper, on real ranks, against a NumPy simulation of its formula. Every rank checks every step."""

# ruff: noqa: E402
import os
import time

from gan_dist.runtime.quiet import import_tensorflow

import_tensorflow(lean=True)

import keras
import numpy as np
import tensorflow as tf
from mpi4py import MPI

import gan_dist
from gan_dist.distributed.cluster import join
from gan_dist.distributed.cluster.compression import allreduce_float16
from gan_dist.distributed.cluster.windows import Store
from gan_dist.optimizers import PairAveragingOptimizer, SynchronousAveragingOptimizer, SynchronousSGDOptimizer

join.join(os.environ["COMM"])
rank, size, world = gan_dist.current_rank(), gan_dist.current_cluster_size(), MPI.COMM_WORLD
random = np.random.default_rng(0)
targets, starts = random.normal(size=(2, size, 5)).astype(np.float32)
RATE, MOMENTUM = 0.1, 0.5


def worker(wrapper, start, compiled, **options):
    """The loss is half the squared distance to this rank's target."""
    weights, idle = keras.Variable(start), keras.Variable(np.ones(2, np.float32))
    optimizer = wrapper(keras.optimizers.SGD(RATE, MOMENTUM))
    optimizer.build([weights, idle])

    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum((weights - targets[rank]) ** 2) / 2
        optimizer.apply_gradients(zip(tape.gradient(loss, [weights, idle]), [weights, idle], strict=True), **options)

    return weights, idle, optimizer, tf.function(step) if compiled else step


def same(variable, expected):
    np.testing.assert_allclose(variable.numpy(), expected, atol=1e-5)


for compiled in (False, True):
    counts = np.arange(1, size + 1)
    synchronous = worker(SynchronousSGDOptimizer, starts[0], compiled, samples=int(counts[rank]))
    averaging = worker(SynchronousAveragingOptimizer, starts[rank], compiled)
    w, v, each_w, each_v = starts[0], 0, starts.copy(), 0
    for _ in range(5):  # two wrapped optimizers, turn about
        v = MOMENTUM * v - RATE * np.average(w - targets, axis=0, weights=counts)
        w = w + v
        synchronous[-1]()
        same(synchronous[0], w)
        each_v = MOMENTUM * each_v - RATE * (each_w - targets)
        each_w = 0.9 * each_w + 0.1 * each_w.mean(axis=0) + each_v
        averaging[-1]()
        same(averaging[0], each_w[rank])
    same(synchronous[1], 1)

    weights, _, optimizer, step = worker(PairAveragingOptimizer, starts[rank], compiled)
    (own_store,) = optimizer._scheme._stores.values()
    peers, read = [], own_store.read
    own_store.read = lambda peer, read=read, peers=peers: peers.append(peer) or read(peer)
    each_w, each_v = starts.copy(), np.zeros_like(starts)
    for turn in [*random.integers(size, size=30), 0]:  # a forced order, in which some workers are faster
        if turn == rank:
            step()
        peer = world.bcast(peers[-1] if turn == rank else None, turn)
        assert peer != turn
        each_v[turn] = MOMENTUM * each_v[turn] - RATE * (each_w[turn] - targets[turn])
        each_w[turn] = (each_w[turn] + each_w[peer]) / 2 + each_v[turn]
        same(weights, each_w[rank])
        world.Barrier()
    assert set(peers) == set(range(size)) - {rank}

# A gradient that only one rank has counts as zero on the others.
lone = keras.Variable(np.zeros(1, np.float32))
SynchronousSGDOptimizer(keras.optimizers.SGD(1.0)).apply_gradients([(tf.ones(1) if rank == 0 else None, lone)])
same(lone, -1 / size)

# A variable for which no rank has a gradient is not averaged either.
busy, apart = keras.Variable(0.0), keras.Variable(float(rank))
SynchronousAveragingOptimizer(keras.optimizers.SGD()).apply([tf.ones(()), None], [busy, apart])
same(apart, rank)

mixed = [keras.Variable(float(rank)), tf.Variable([rank + 2**40], dtype=tf.int64), tf.Variable(rank, dtype=tf.bfloat16)]
tf.function(lambda: gan_dist.broadcast_variables(mixed, root_rank=1))()
assert [int(np.ravel(variable.numpy())[0]) for variable in mixed] == [1, 1 + 2**40, 1]

# Far above float16's largest value, and far below its smallest.
values = (random.uniform(1, 2, (size, 4, 1024)) * np.array([1e9, 1, 1e-12, 0])[:, None]).astype(np.float32)
total = allreduce_float16(join.current(), tf.constant([*values[rank].ravel(), 1234.567]), exact=1).numpy()
np.testing.assert_allclose(total[:-1], values.sum(axis=0).ravel(), rtol=2e-3)
np.testing.assert_allclose(total[-1], size * 1234.567, rtol=1e-6)

# Everybody writes and reads as fast as they can. A vector of two versions would be a torn read.
store, seen, until = Store(np.zeros(500_000, np.float32)), set(), time.monotonic() + 1.5
for version in range(1, 10**6):
    store.publish(np.full(500_000, version, np.float32))
    got = store.read((rank + 1) % size)
    assert got.min() == got.max()
    seen.add(got[0])
    if time.monotonic() > until and version > 20:
        break
assert len(seen) > 1
world.Barrier()
print(f"rank {rank} agrees")
