"""Values that change with the step, and every Keras optimizer."""

import math

import keras
import numpy as np
import pytest
from helpers import TINY, differing, job_for, metrics, slots, take_steps, tensors, vector
from programs.any_optimizer import OPTIMIZERS, AnyOptimizer

import gan_dist
from gan_dist.models.dcgan import DCGAN
from gan_dist.protocol.building import build_model
from gan_dist.protocol.variables import read
from gan_dist.run_storage.folder import RunFolder

pytestmark = pytest.mark.usefixtures("no_report")


def scheduling(**functions):
    class Scheduled(DCGAN):
        def scheduled_values(self, progress, images):
            return {name.replace("__", "/"): function(images // 8) for name, function in functions.items()}

    return Scheduled


def test_every_kind_of_value_follows_its_schedule_in_one_trace():
    model = scheduling(
        generator__learning_rate=lambda step: 1e-3 * step,
        discriminator__learning_rate=lambda step: 0,
        discriminator__beta_2=lambda step: (0.5, 0.75, 0)[step],
        r1=lambda step: 10.0**step,
        ada_p=lambda step: step / 4,
        ema_half_life=lambda step: 8 * step,
    )
    job, ones = (job_for(model, **TINY, beta1=0, augment="ada") for model in (model, scheduling(r1=lambda step: 1)))
    kernel, average = "network/generator/to_image/kernel", "ema/generator/to_image/kernel"
    velocity, expected = 0, read(job.state.weights)[kernel]
    for step, beta2 in enumerate((0.5, 0.75, 0)):
        before = read(job.state.weights)[kernel]
        (outcome,) = take_steps(job, 1)[0].outcomes
        gradient, now = vector(slots(job, optimizer="discriminator")), read(job.state.weights)[kernel]
        velocity = beta2 * velocity + (1 - beta2) * gradient**2
        np.testing.assert_allclose(
            vector(slots(job, "velocity", "discriminator")), velocity, rtol=1e-4, atol=1e-7 * velocity.max()
        )
        expected = now + (0.5 ** (1 / step) if step else 0) * (expected - now)
        np.testing.assert_allclose(job.state.averages[average], expected, atol=1e-7)
        assert np.array_equal(before, now) == (step == 0) and outcome.losses["ada/p"] == pytest.approx(step / 4)
        assert 0.1 < outcome.losses["r1"] / take_steps(ones, 1)[0].outcomes[0].losses["r1"] / 10**step < 9
    ((program,),) = (program._traces.values() for program in job.trainer._stage.steps.values())
    assert program and float(job.state.learning_rates["generator"]) == pytest.approx(2e-3)


@pytest.mark.parametrize(
    ("functions", "message"),
    [
        (dict(lr_g=lambda step: 1), "lr_g, which nothing reads.*generator/learning_rate"),
        (dict(generator__beta_2=lambda step: 1), "out of its range"),
        (dict(r1=lambda step: math.nan), "out of its range"),
    ],
)
def test_a_schedule_that_cannot_work_is_refused(functions, message):
    with pytest.raises(gan_dist.UsageError, match=message):
        job_for(scheduling(**functions), **TINY)


@pytest.mark.slow
def test_schedules_are_logged_and_go_on_after_a_pause(tmp_path):
    model = scheduling(r1=lambda step: 1 + step, generator__beta_2=lambda step: step / 5)
    settings = TINY | dict(steps=4, log_every=1, eager=True)
    whole = gan_dist.fit(model, **settings, out=tmp_path / "whole")
    for stop in (2, None):
        paused = gan_dist.fit(model, **settings, stop_at=stop, out=tmp_path / "paused")
    assert not differing(tensors(whole), tensors(paused))
    assert [line["schedule/r1"] for line in metrics(paused)] == [1, 2, 3, 4]


def test_the_list_of_optimizers_has_all_that_keras_has():
    stock = {c for c in vars(keras.optimizers).values() if isinstance(c, type) and issubclass(c, keras.Optimizer)}
    assert stock - {keras.Optimizer} <= {type(make()) for make in OPTIMIZERS.values()}


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_keras_optimizer_steps_as_it_does_alone_and_resumes(name, tmp_path, capfd):
    settings = dict(optimizer=name, bitwise=True, steps=4, sample_every=0)
    job = job_for(AnyOptimizer, **settings)
    alone = build_model(AnyOptimizer, job.settings, 0)
    start = vector(read(job.state.weights))
    for step in range(4):
        alone.step_by_hand(job.feed.read(step)[0].images[0])
    run = gan_dist.fit(AnyOptimizer, **settings, checkpoint_every=1, keep_checkpoints=4, out=tmp_path)
    found, whole = vector(tensors(run, prefix="network")), tensors(run)
    expected = vector({f"{layer.name}/{v.name}": v.numpy() for layer in alone.layers for v in layer.weights})
    assert np.linalg.norm(found - expected) < 1e-3 * np.linalg.norm(expected - start)
    for step in (2, 3, 4):
        RunFolder(run).checkpoint_path(step).unlink()
    capfd.readouterr()
    assert not differing(tensors(gan_dist.fit(AnyOptimizer, **settings, out=run)), whole)
    assert "resuming at 1" in capfd.readouterr().out
