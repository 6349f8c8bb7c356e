"""The wrappers and callbacks in `keras.Model.fit`."""

import re
import sys

import keras
import numpy as np
import pytest
from helpers import HIDE_EXTRAS, PROGRAMS, ROOT, SCRIPT, finish, on_ranks

import gan_dist
from gan_dist import callbacks, optimizers

PLAIN_KERAS = """
import sys
sys.modules["gan_dist"] = None
import keras
optimizer = keras.saving.load_model(sys.argv[1]).optimizer
print(type(optimizer) is keras.optimizers.Adam, int(optimizer.iterations), bool(optimizer.variables[-1].numpy().all()))
"""


@pytest.mark.parametrize("name", optimizers.__all__)
def test_a_wrapper_is_an_optimizer_with_the_state_of_the_one_that_it_wraps(name):
    plain = keras.optimizers.SGD(0.5, momentum=0.9)
    wrapped = getattr(optimizers, name)(plain)
    assert isinstance(wrapped, keras.optimizers.SGD) and isinstance(wrapped, getattr(optimizers, name))
    wrapped.learning_rate = 0.25
    wrapped.apply([keras.ops.ones(())], [variable := keras.Variable(1.0)])
    assert (float(variable), int(plain.iterations), wrapped.optimizer) == (0.75, 1, plain)
    assert type(keras.optimizers.deserialize(keras.optimizers.serialize(wrapped))) is keras.optimizers.SGD


def test_a_loss_scale_outside_the_wrapper_is_refused(monkeypatch):
    monkeypatch.setattr(callbacks, "current_cluster_size", lambda: 2)
    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
    model.compile(
        keras.optimizers.LossScaleOptimizer(optimizers.SynchronousSGDOptimizer(keras.optimizers.SGD())), "mse"
    )
    with pytest.raises(gan_dist.UsageError, match="inside"):
        model.fit(np.ones((1, 1)), np.ones(1), callbacks=[callbacks.BroadcastGlobalVariablesCallback(0)])


@pytest.mark.cpu
@pytest.mark.slow
def test_two_ranks_on_halves_are_plain_keras_on_the_whole_and_save_a_plain_file(tmp_path):
    assert finish(on_ranks(2, *SCRIPT, PROGRAMS / "keras_fit.py", tmp_path), tmp_path).count("agrees") == 2
    assert "True 12 True" in finish([sys.executable, "-c", HIDE_EXTRAS + PLAIN_KERAS, tmp_path / "1.keras"], tmp_path)


@pytest.mark.cpu
@pytest.mark.slow
def test_the_keras_gan_of_the_docs(tmp_path):
    radii = re.findall(r"radius (\S+),", finish(on_ranks(2, *SCRIPT, ROOT / "examples/keras_gan.py"), tmp_path))
    assert len(radii) == 2 and radii[0] == radii[1] and 0.6 < float(radii[0]) < 1.4
