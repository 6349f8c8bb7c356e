"""A callback sees the EMA networks, adds to the log and stops the run."""

import numpy as np
import pytest
from helpers import TINY, metrics

import gan_dist

pytestmark = pytest.mark.slow


class Brightness(gan_dist.Callback):
    def __init__(self):
        self.drawn = {}

    def on_measure(self, step, run):
        self.drawn[step] = run.generate(2)
        if step == 6:
            self.request_stop()
        return {"mine/brightness": self.drawn[step].mean(), "mine/nothing": np.nan}


@pytest.mark.parametrize("workers", [None, pytest.param(2, marks=pytest.mark.cpu)])
def test_a_callback_measures_the_ema_logs_and_stops_every_rank(tmp_path, workers):
    settings = TINY | dict(steps=50, sample_every=3, log_every=0, eager=True, workers=workers, out=tmp_path)
    run = gan_dist.load(gan_dist.fit(**settings, callbacks=[callback := Brightness()]))
    assert run.step == 7 and list(callback.drawn) == [3, 6, 7]
    np.testing.assert_array_equal(callback.drawn[7], run.generate(2))
    logged = {line["step"]: line["mine/brightness"] for line in metrics(tmp_path)}
    assert logged == {step: drawn.mean() for step, drawn in callback.drawn.items()}
    assert not np.array_equal(callback.drawn[3], callback.drawn[6])
    if not workers:
        assert gan_dist.load(gan_dist.fit(**settings, stop_at=10, callbacks=[callback])).step == 10


@pytest.mark.callback_fails
def test_a_callback_cannot_spoil_the_logs_own_values(tmp_path, capfd):
    class Clashing(gan_dist.Callback):
        def on_measure(self, step, run):
            return {"step": 99}

    gan_dist.fit(**TINY, steps=1, eager=True, callbacks=[Clashing()], out=tmp_path)
    assert metrics(tmp_path)[0]["step"] == 1 and "a value of its own named step" in capfd.readouterr().err
