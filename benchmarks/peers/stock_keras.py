"""The `mnist` DCGAN in stock Keras and float32, as plain Horovod or under MultiWorkerMirroredStrategy.

mpirun -np 2 python stock_keras.py horovod|multi-worker STEPS
"""

import functools
import json
import os
import socket
import sys
from collections.abc import Callable
from typing import Any

os.environ |= {"OMPI_MCA_mpi_yield_when_idle": "1", "HOROVOD_CYCLE_TIME": "1"}

import keras
import tensorflow as tf
from keras import layers
from mpi4py import MPI
from tensorflow.python.eager import context
from timing import BATCHES, SHAPES, report

WORLD = MPI.COMM_WORLD
LOCAL = BATCHES["mnist"] // WORLD.size


def make_step(exchange: Callable[[tf.Tensor], tf.Tensor]) -> Callable[[tf.Tensor], tf.Tensor]:
    def activation() -> list[Any]:
        return [layers.BatchNormalization(), layers.LeakyReLU(0.3)]

    def up(filters: int, stride: int, **options: Any) -> Any:
        return layers.Conv2DTranspose(filters, 5, stride, "same", use_bias=False, **options)

    def down(filters: int) -> list[Any]:
        return [layers.Conv2D(filters, 5, 2, "same"), layers.LeakyReLU(0.3), layers.Dropout(0.3)]

    start = [keras.Input([100]), layers.Dense(7 * 7 * 256, use_bias=False), *activation(), layers.Reshape([7, 7, 256])]
    g = keras.Sequential([*start, up(128, 1), *activation(), up(64, 2), *activation(), up(1, 2, activation="tanh")])
    d = keras.Sequential([keras.Input(SHAPES["mnist"]), *down(64), *down(128), layers.Flatten(), layers.Dense(1)])
    optimizers = [keras.optimizers.Adam(1e-4) for _ in range(2)]
    for network, optimizer in zip((g, d), optimizers, strict=True):
        optimizer.build(network.trainable_variables)

    def step(images: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape(persistent=True) as tape:
            real, fake = d(images, training=True), d(g(tf.random.normal([LOCAL, 100]), training=True), training=True)
            losses = [tf.reduce_mean(x) for x in (tf.nn.softplus(-fake), tf.nn.softplus(-real) + tf.nn.softplus(fake))]
        gradients = [tape.gradient(loss, net.trainable_variables) for loss, net in zip(losses, (g, d), strict=True)]
        for optimizer, part in zip(optimizers, gradients, strict=True):
            optimizer.apply([exchange(gradient) for gradient in part])
        return losses[0]

    return step


def main(kind: str, steps: int, out: str | None = None) -> None:
    tf.config.threading.set_intra_op_parallelism_threads(max(1, len(os.sched_getaffinity(0)) // WORLD.size))
    tf.config.threading.set_inter_op_parallelism_threads(1)
    if kind == "horovod":
        import horovod.tensorflow as hvd

        hvd.init()
        run = tf.function(make_step(hvd.allreduce))
    else:
        with socket.create_server(("127.0.0.1", 0)) as server:
            workers = WORLD.allgather(f"127.0.0.1:{server.getsockname()[1]}")
        os.environ["TF_CONFIG"] = json.dumps(
            {"cluster": {"worker": workers}, "task": {"type": "worker", "index": WORLD.rank}}
        )
        # The benchmark suspends a job between its turns, which the workers must not take for a failure.
        configure = context.Context.configure_coordination_service
        context.Context.configure_coordination_service = functools.partialmethod(
            configure, heartbeat_timeout_in_ms=10**8
        )
        strategy = tf.distribute.MultiWorkerMirroredStrategy()
        with strategy.scope():
            step = make_step(lambda gradient: gradient / WORLD.size)  # the optimizer sums over the replicas
        run = tf.function(lambda images: strategy.run(step, (images,)))
    images = tf.random.uniform([LOCAL, *SHAPES["mnist"]], -1, 1)
    report(lambda: run(images).numpy(), "mnist", steps, WORLD.rank, out)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), *sys.argv[3:])
