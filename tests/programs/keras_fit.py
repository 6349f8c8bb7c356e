"""On two ranks: `keras.Model.fit` on halves of each batch, against plain Keras on the whole."""

import sys
from pathlib import Path

import keras
import numpy as np

import gan_dist
from gan_dist import callbacks, optimizers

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
print("agrees")
