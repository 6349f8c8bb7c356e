import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    MODELS,
    PROGRAMS,
    ROOT,
    SCRIPT,
    finish,
    fit_on_ranks,
    metrics,
    on_ranks,
    tensors,
    vector,
)

import gan_dist
from gan_dist import optimizers
from gan_dist.data.sources.arrays.named import SAMPLE


@pytest.mark.parametrize("name", optimizers.__all__)
def test_alone_a_wrapper_is_the_optimizer_that_it_wraps(name):
    def train(optimizer):
        table, idle = keras.Variable(np.ones((3, 2), np.float32)), keras.Variable(1.0)

        @tf.function(autograph=False)
        def step():
            with tf.GradientTape() as tape:
                loss = tf.gather(table.value, [0, 2]) ** 2  # a sparse gradient, and none for `idle`
            optimizer.apply(tape.gradient(loss, [table, idle]), [table, idle])

        step(), step()
        return [*table.numpy().ravel(), float(idle), int(optimizer.iterations)]

    plain, wrapped = (keras.optimizers.AdamW(0.1, weight_decay=0.5) for _ in range(2))
    np.testing.assert_allclose(train(getattr(optimizers, name)(wrapped)), train(plain), rtol=1e-6)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("kind", [keras.Variable, tf.Variable])
def test_a_variable_that_has_a_gradient_only_at_times_moves_as_in_keras(kind, compiled):
    def train(optimizer):
        variables, seen = [kind(1.0), kind(1.0)], []

        def step(has_gradient):
            optimizer.apply([tf.ones(()), tf.ones(()) if has_gradient else None], variables)

        optimizer.build(variables)
        for has_gradient in (True, False, False, True):
            (tf.function(step) if compiled else step)(has_gradient)
            seen.append([float(variable) for variable in variables])
        return seen

    plain, wrapped = (keras.optimizers.SGD(0.1, momentum=0.9, weight_decay=0.1) for _ in range(2))
    np.testing.assert_allclose(train(optimizers.SynchronousSGDOptimizer(wrapped)), train(plain), rtol=1e-6)


@pytest.mark.cpu
@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "comm"), [(2, "horovod"), (3, "mpi")])
def test_the_formulas_on_real_ranks(tmp_path, ranks, comm):
    assert (
        finish(on_ranks(ranks, PROGRAMS / "simulate_optimizers.py"), tmp_path, env={"COMM": comm}).count("agrees")
        == ranks
    )


@pytest.mark.cpu
@pytest.mark.slow
def test_the_plain_loop_of_the_docs(tmp_path):
    errors = re.findall(r"of 2: error (\S+)", finish(on_ranks(2, *SCRIPT, ROOT / "examples/keras_loop.py"), tmp_path))
    assert len(errors) == 2 and errors[0] == errors[1] and float(errors[0]) < 1e-3


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    faulty = dict(model=PROGRAMS / "faulty_gan.py", precision="float32")
    batch = [
        dict(model=ROOT / "examples/my_gan.py", hidden=64, steps=800, max_images=400, sample_every=0, out=root / "own")
    ]
    for sync in ("sma", "async-sgd"):
        batch += [MODELS["cyclegan"] | dict(sync=sync, steps=60, log_every=15, sample_every=25, out=root / sync)]
        batch += [
            faulty | dict(sync=sync, steps=20, stop_at=stop, log_every=5, out=root / f"{sync}-resumed")
            for stop in (9, 20)
        ]
    batch += [faulty | dict(sync="async-sgd", steps=150, fault="slow", culprit=0, fault_from=0, out=root / "uneven")]
    batch += [faulty | dict(sync="async-sgd", steps=10**7, minutes=0.03, out=root / "timed")]
    batch += [faulty | dict(sync=sync, steps=1, beta1=0, out=root / f"first-{sync}") for sync in ("sma", "sync-sgd")]
    fit_on_ranks(2, batch, root)
    return root


@pytest.mark.cpu
@pytest.mark.slow
def test_the_custom_model_of_the_docs_learns_on_two_ranks(runs):
    real, fake = np.load(SAMPLE)["images"], gan_dist.load(runs / "own").generate(100)[..., 0]
    assert np.corrcoef(fake.mean(axis=0).ravel(), real.mean(axis=0).ravel())[0, 1] > 0.8
    assert fake.std(axis=0).mean() > real.std(axis=0).mean() / 4


@pytest.mark.cpu
@pytest.mark.slow
@pytest.mark.parametrize("sync", ["sma", "async-sgd"])
def test_averaging_learns_logs_its_distance_and_resumes(runs, sync):
    lines = metrics(runs / sync)
    assert lines[-1]["step"] == 60 and lines[-1]["loss/cycle"] < lines[0]["loss/cycle"]
    assert all(0 < line["replica_distance"] < 10 for line in lines)
    assert [path.stem for path in sorted((runs / sync / "samples").iterdir())] == [
        f"step-{n:08d}" for n in (25, 50, 60)
    ]
    steps = [line["step"] for line in metrics(runs / f"{sync}-resumed")]
    assert steps == sorted(set(steps)) and 9 in steps and steps[-1] == 20


@pytest.mark.cpu
@pytest.mark.slow
def test_a_checkpoint_of_sma_is_the_mean_of_the_replicas(runs):
    """Each replica's momentum is its own gradient, so their mean is the gradient of sync-sgd."""
    mean, whole = (vector(tensors(runs / f"first-{sync}"), "momentum") for sync in ("sma", "sync-sgd"))
    np.testing.assert_allclose(mean, whole, atol=1e-6)


@pytest.mark.cpu
@pytest.mark.slow
def test_under_async_a_slow_worker_takes_fewer_steps_and_the_clock_still_stops_all(runs):
    assert 0 < tensors(runs / "uneven")["optimizer/generator/iteration"] < 150 == gan_dist.load(runs / "uneven").step
    assert gan_dist.load(runs / "timed").step == metrics(runs / "timed")[-1]["step"] < 10**7
