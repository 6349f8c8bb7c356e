"""On two ranks: `keras.Model.fit` on halves of each batch, against plain Keras on the whole."""

import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import gan_dist
from gan_dist import callbacks, optimizers
from gan_dist.distributed.cluster import join

rank = gan_dist.current_rank()
random = np.random.default_rng(0)
x, y = random.normal(size=(64, 5)).astype("float32"), random.normal(size=(64, 2)).astype("float32")


def fit(seed, optimizer, rows, more, **options):
    keras.utils.set_random_seed(seed)
    model = keras.Sequential([keras.Input([5]), keras.layers.Dense(7, "tanh"), keras.layers.Dense(2)])
    model.compile(optimizer, "mse", **options)
    batch_size = len(x[rows]) // 4
    return model, model.fit(x[rows], y[rows], batch_size, 3, verbose=0, shuffle=False, callbacks=more).history


def together():
    return [callbacks.BroadcastGlobalVariablesCallback(0), callbacks.MetricAverageCallback()]


for rate, steering in (
    (keras.optimizers.schedules.CosineDecay(0.05, 12), []),
    (0.05, [keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)]),
):
    whole, expected = fit(0, keras.optimizers.Adam(rate), slice(None), steering)
    wrapped = optimizers.SynchronousSGDOptimizer(keras.optimizers.Adam(rate))
    half, found = fit(rank, wrapped, slice(rank, None, 2), [*together(), *steering], jit_compile=bool(steering))
    for ours, theirs in zip(half.get_weights(), whole.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
    np.testing.assert_allclose(found["loss"], expected["loss"], rtol=1e-5)
half.save(Path(sys.argv[1], f"{rank}.keras"))

for wrapper in (optimizers.SynchronousAveragingOptimizer, optimizers.PairAveragingOptimizer):
    losses = fit(rank, wrapper(keras.optimizers.Adam(0.05)), slice(rank, None, 2), together())[1]["loss"]
    assert losses[-1] < losses[0]


class Players(keras.Model):
    """It keeps an optimizer in each kind of place."""

    def __init__(self):
        super().__init__()
        self.nets = [keras.Sequential([keras.Input([5]), keras.layers.Dense(1)]) for _ in range(3)]
        first, second, third = (optimizers.SynchronousSGDOptimizer(keras.optimizers.Adam(1e-2)) for _ in range(3))
        self.by_name, self.listed = {"g": first}, [(second,)]
        self.nets[2].compile(third)
        self.compile()

    def rules(self):
        return self.by_name["g"], self.listed[0][0], self.nets[2].optimizer

    def train_step(self, points):
        for net, rule in zip(self.nets, self.rules(), strict=True):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((net(points) - points[:, :1]) ** 2)
            rule.apply(tape.gradient(loss, net.trainable_weights), net.trainable_weights)
        return {"loss": loss}


players = Players()
for rule in players.rules() if rank == 0 else ():
    rule.learning_rate = 1e-4
players.fit(x[rank::2], batch_size=8, callbacks=together(), verbose=0)
np.testing.assert_allclose([float(rule.learning_rate) for rule in players.rules()], 1e-4)
np.testing.assert_array_equal(*join.current().gather(np.concatenate([w.ravel() for w in players.get_weights()])))
print("agrees")
