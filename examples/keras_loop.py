"""A plain Keras training loop on many workers: horovodrun -np 2 python examples/keras_loop.py"""

import keras
import numpy as np
import tensorflow as tf

import gan_dist
from gan_dist.optimizers import SynchronousSGDOptimizer

rank, size = gan_dist.current_rank(), gan_dist.current_cluster_size()

x = np.random.default_rng(0).normal(size=(1024, 8)).astype("float32")
y = x @ np.arange(8, dtype="float32")[:, None]
# Every rank must take the same number of steps, so batch first, and deal out a multiple of the ranks.
batches = tf.data.Dataset.from_tensor_slices((x, y)).repeat().batch(32).take(300 * size).shard(size, rank)

model = keras.Sequential([keras.Input([8]), keras.layers.Dense(1)])
optimizer = SynchronousSGDOptimizer(keras.optimizers.Adam(0.1))
gan_dist.broadcast_variables(model.variables)


@tf.function
def step(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(x) - y) ** 2)
    gradients = tape.gradient(loss, model.trainable_variables)
    optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
    return loss


for batch in batches:
    step(*batch)
print(f"rank {rank} of {size}: error {np.mean((model(x) - y) ** 2):.9f}")
