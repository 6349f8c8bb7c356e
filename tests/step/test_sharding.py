"""The sharded update. Threads stand in for the ranks of a host here; test_equivalence.py has real ones."""

import threading
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf

from gan_dist.distributed.cluster import host
from gan_dist.distributed.cluster.base import Cluster
from gan_dist.runtime.launcher import Launch
from gan_dist.step.sharding import FlatAdam
from gan_dist.step.slots import build_slots
from gan_dist.step.updates import update_for

SHAPES = [(), (7,), (33, 61), (16, 4), (3, 3, 5, 9)]


def on_threads(size, work):
    """`work` gets each rank's cluster."""
    barrier, values = threading.Barrier(size, timeout=60), [None] * size

    class Threaded(Cluster):
        def __init__(self, rank):
            self.rank, self.size = rank, size

        def gather(self, value):
            values[self.rank] = value
            barrier.wait()
            found = list(values)
            barrier.wait()
            return found

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(work, map(Threaded, range(size))))


@pytest.fixture
def ranks(monkeypatch):
    def run(size, work, local_size=None):
        monkeypatch.setattr(host, "detect", lambda: Launch("mpirun", 0, size, 0, local_size or size))
        return on_threads(size, lambda cluster: work(host.Host.of(cluster, 2**22)))

    return run


def test_no_rank_passes_a_barrier_before_all_have_come(ranks):
    def work(shared):
        counts, least = shared.allocate((shared.size,), np.int64), []
        for turn in range(1, 300):
            counts[shared.rank] = turn
            shared.wait()
            least.append(counts.min() - turn)
        return min(least)

    assert ranks(5, work) == [0] * 5


def test_ranks_that_cannot_share_memory_all_do_without(ranks, monkeypatch):
    assert ranks(2, lambda shared: shared, local_size=1) == [None, None]
    monkeypatch.setattr(host, "_offer", lambda descriptor: (f"/proc/self/fd/{descriptor}", "another's"))
    assert ranks(2, lambda shared: shared) == [None, None]


def adam_and_weights():
    random = np.random.default_rng(0)
    weights = {
        f"network/g/{at}": keras.Variable(np.float32(random.normal(size=shape)), name=f"w{at}")
        for at, shape in enumerate(SHAPES)
    }
    weights["network/g/1"].constraint = keras.constraints.NonNeg()
    weights["network/g/3"].assign(np.full(SHAPES[3], -0.0))
    adam = keras.optimizers.Adam(0.01, 0.5)
    return adam, weights, build_slots(adam, weights)


def gradients(step, weights):
    """The fourth weight's is 0, and at every other step two have none."""
    random, present = np.random.default_rng(step), [0, 3, 4] if step % 2 else range(5)
    found = [tf.constant(np.float32(random.normal(size=SHAPES[at]) * (at != 3))) for at in present]
    return found, [list(weights.values())[at] for at in present]


@pytest.mark.cpu
@pytest.mark.parametrize("size", [2, 3, 12])
def test_shards_give_the_bits_of_adam_on_whole_tensors(ranks, size):
    tf.constant(0.0)  # from here on, TensorFlow's cache of scalars gives this for -0.0 too
    states = [adam_and_weights() for _ in range(size + 1)]

    def work(shared):
        adam, weights, slots = states[shared.rank]
        flat = FlatAdam(adam, weights, slots, shared, np.float32)
        for step in range(5):
            whole, variables = gradients(step, weights)
            own = flat.pack(variables, [part * float(step % size == shared.rank) for part in whole])
            flat.send(own)
            shared.wait()
            flat.step(flat.total(own), variables)
            shared.wait()
            flat.finish(variables)
        return {name: weight.numpy() for name, weight in weights.items()}, flat.gather()

    adam, weights, slots = states[-1]
    for step in range(5):
        update_for(adam, weights, slots, Cluster())(*gradients(step, weights))
    found = ranks(size, work)
    for name, weight in weights.items():
        assert {own[name].tobytes() for own, _ in found} == {weight.numpy().tobytes()}
    assert len(moments := found[0][1]) == 2 * len(SHAPES)
    assert all(np.array_equal(values, slots[name].numpy()) for name, values in moments.items())
