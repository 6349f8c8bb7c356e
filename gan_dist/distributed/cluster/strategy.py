"""Collectives by tf.distribute: the devices of one process, many processes, or a TPU."""

import contextlib
import json
import os
import pickle
import socket
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from gan_dist.distributed.cluster import addresses
from gan_dist.distributed.cluster.base import Cluster
from gan_dist.errors import UsageError
from gan_dist.runtime import devices, hardware
from gan_dist.runtime.launcher import Launch

T = TypeVar("T")


class StrategyCluster(Cluster):
    has_plain_variables = False

    needs_own_gpu = True
    compiles_steps = False

    def __init__(self, strategy: tf.distribute.Strategy, rank: int = 0, size: int = 1) -> None:
        self.strategy, self.rank, self.size = strategy, rank, size
        self.replicas = len(strategy.extended.worker_devices)
        self.name = f"tf.distribute ({type(strategy).__name__.replace('CollectiveAllReduce', 'MultiWorkerMirrored')})"
        self.on_tpu = isinstance(strategy, tf.distribute.TPUStrategy)
        if strategy.num_replicas_in_sync != self.workers:
            raise UsageError("--comm tf needs the same number of devices in every process.")
        self._sum = tf.function(self._sum_over_processes, autograph=False)
        any_length = [tf.TensorSpec([None], tf.int64)]
        self._sum_any_length = tf.function(self._sum_over_processes, any_length, autograph=False)

    @property
    def accelerated(self) -> bool:
        return self.on_tpu or devices.on_gpu()

    def fast_precisions(self) -> set[str]:
        return {"bfloat16"} if self.on_tpu else hardware.fast_precisions()

    def scope(self) -> contextlib.AbstractContextManager[Any]:
        return self.strategy.scope()

    def copies(self, variable: tf.Variable) -> Sequence[tf.Variable]:
        return self.strategy.experimental_local_results(variable)

    def across_replicas(self, work: Callable[..., Any], inputs: Sequence[Any]) -> tuple[list[tf.Tensor], list[Any]]:
        if self.on_tpu and len({str([x.shape for x in tf.nest.flatten(part)]) for part in inputs}) > 1:
            raise UsageError(f"A TPU needs equal shares: make the groups a multiple of its {self.replicas} cores.")
        spread = tf.nest.map_structure(lambda *parts: self._spread(parts), *inputs)
        tensors, rest = zip(*self.strategy.experimental_local_results(self.strategy.run(work, (spread,))), strict=True)
        # Sum over this process's replicas only. As in any cluster, `allreduce` then sums over the processes.
        return [tf.add_n(same) for same in zip(*tensors, strict=True)], list(rest)

    def allreduce(self, tensor: tf.Tensor) -> tf.Tensor:
        return tensor if self.size == 1 else self._sum(tensor)

    def broadcast_tensor(self, tensor: tf.Tensor, root: int = 0) -> tf.Tensor:
        # All-reduce the bits as integers: adding the other ranks' zeros then keeps -0 and a NaN's payload.
        bits = tf.bitcast(tensor, tf.int32 if tensor.dtype.size == 4 else tf.int64)
        total = self.allreduce(tf.cast(bits, tf.int64) * int(self.rank == root))
        return tf.bitcast(tf.cast(total, bits.dtype), tensor.dtype)

    def gather(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        data = pickle.dumps(value)
        words = np.frombuffer(data + bytes(-len(data) % 8), np.int64)
        lengths = self._sum_any_length(np.eye(self.size, dtype=np.int64)[self.rank] * len(words)).numpy()
        ends = np.cumsum(lengths)
        row = np.pad(words, (ends[self.rank] - len(words), ends[-1] - ends[self.rank]))
        return [pickle.loads(part.tobytes()) for part in np.split(self._sum_any_length(row).numpy(), ends[:-1])]

    def _spread(self, values: Sequence[Any]) -> Any:
        return self.strategy.experimental_distribute_values_from_function(
            lambda context: values[context.replica_id_in_sync_group % self.replicas]
        )

    def _sum_over_processes(self, tensor: tf.Tensor) -> tf.Tensor:
        def on_replica(value: tf.Tensor) -> tf.Tensor:
            return tf.distribute.get_replica_context().all_reduce("SUM", tf.identity(value))  # the copy has a device

        spread = self._spread([tensor] + [tf.zeros_like(tensor)] * (self.replicas - 1))
        return self.strategy.experimental_local_results(self.strategy.run(on_replica, (spread,)))[0]


def mirrored() -> StrategyCluster:
    local = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
    return StrategyCluster(tf.distribute.MirroredStrategy([device.name for device in local]))


def multi_worker(launch: Launch) -> StrategyCluster:
    if launch.name != "TF_CONFIG":
        os.environ["TF_CONFIG"] = json.dumps(_config_from_mpi(launch))
    how = tf.distribute.experimental.CommunicationImplementation
    options = tf.distribute.experimental.CommunicationOptions(implementation=how.NCCL if devices.on_gpu() else how.RING)
    try:
        strategy = tf.distribute.MultiWorkerMirroredStrategy(communication_options=options)
    except RuntimeError as error:
        raise UsageError(f"--comm tf connects its ranks before TensorFlow starts, so call fit first. {error}") from None
    return StrategyCluster(strategy, launch.rank, launch.size)


def tpu(name: str) -> StrategyCluster:
    """Call this only with a name that the user gave, because the resolver queries the cloud's metadata server."""
    resolver = tf.distribute.cluster_resolver.TPUClusterResolver(tpu=name)
    tf.config.experimental_connect_to_cluster(resolver)
    tf.tpu.experimental.initialize_tpu_system(resolver)
    return StrategyCluster(tf.distribute.TPUStrategy(resolver))


def _config_from_mpi(launch: Launch) -> dict[str, Any]:
    from mpi4py import MPI

    with socket.socket() as probe:
        probe.bind(("", 0))
        everyone = MPI.COMM_WORLD.allgather((addresses.this_host(), probe.getsockname()[1]))
    hosts = [host for host, _ in everyone]
    workers = [f"{addresses.route(host, hosts)}:{port}" for host, port in everyone]
    return {"cluster": {"worker": workers}, "task": {"type": "worker", "index": launch.rank}}
