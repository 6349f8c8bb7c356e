import compileall
import functools
import gc
import os
import sysconfig
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

os.environ["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
os.environ |= {
    "TF_NUM_INTRAOP_THREADS": "1",  # so that one process can run with and without --bitwise
    "OPENBLAS_NUM_THREADS": "1",  # more would spin on the core of the other test process
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",  # the test processes share a GPU
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "WANDB_MODE": "offline",  # the trackers must not call out
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

from gan_dist import console, nn  # noqa: E402, F401  # nn imports TensorFlow without its noise
from gan_dist.distributed.cluster import join  # noqa: E402
from gan_dist.inference import exporting  # noqa: E402
from gan_dist.runtime import devices  # noqa: E402
from gan_dist.runtime.footprint import Footprint  # noqa: E402

join.join()

# Where PYTHONDONTWRITEBYTECODE is set, each of the hundreds of ranks would otherwise compile the package again.
compileall.compile_dir(Path(__file__).parent.parent / "gan_dist", quiet=2)


def pytest_collection_modifyitems(items):
    """The files with the most slow tests go first, so that both test processes end together, on quick ones."""
    slow = Counter(item.path for item in items if item.get_closest_marker("slow"))
    items.sort(key=lambda item: (-slow[item.path], item.path))
    if devices.on_gpu():  # some tests start more ranks than it has, or are about CPUs
        for item in items:
            if item.get_closest_marker("cpu"):
                item.add_marker(pytest.mark.skip(reason="for CPUs: run it with CUDA_VISIBLE_DEVICES=''"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("GAN_DIST_NO_SKIPS"):
        report.outcome, report.longrepr = "failed", f"GAN_DIST_NO_SKIPS is set, and: {report.longrepr}"
    return report


def pytest_sessionfinish():
    gc.freeze()  # or pytest and Python would search gigabytes of old graphs for garbage before they exit


@pytest.fixture(scope="module", autouse=True)
def shortcuts(request):
    """Leave out work that changes no result, and that takes a third of the time of a tiny run.

    Files that are marked `as_shipped` are the unpatched twins, which train every model. So is every launched process.
    """
    from tensorflow.python.framework import ops
    from tensorflow.python.ops import gen_resource_variable_ops as variables

    with pytest.MonkeyPatch.context() as patch:
        if not request.node.get_closest_marker("as_shipped"):
            # The memory check builds each model a second time, and the plan traces steps that a test may never take.
            patch.setattr("gan_dist.job.inputs.check_memory", lambda *arguments: None)
            patch.setattr("gan_dist.step.trainer.Trainer.footprint", lambda self: Footprint(0, 0))
            # For its error messages, TensorFlow stores the Python stack with each operation that it traces,
            patch.setattr(ops, "_create_c_op", functools.partial(ops._create_c_op, extract_traceback=False))
            # and compiles the operation that makes a variable anew for each variable's name.
            handle = variables.var_handle_op
            patch.setattr(variables, "var_handle_op", lambda **options: handle(**options | {"debug_name": ""}))
        yield


@pytest.fixture(scope="module")
def no_report():
    """The report and the check of the samples take a second or more at the end of each run. Other files have both."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gan_dist.job.callbacks.report.Report.on_end", lambda self: None)
        patch.setattr("gan_dist.job.callbacks.health.Health.on_state", lambda self, moment: None)
        yield


@pytest.fixture(scope="session", autouse=True)
def failed_callbacks():
    found, warn_of = [], console.warn_of
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            console, "warn_of", lambda what, error: (found.append(f"{what}: {error!r}"), warn_of(what, error))
        )
        yield found


@pytest.fixture(autouse=True)
def no_callback_fails(failed_callbacks, request):
    """A run only warns of a failed preview, score or report, which would leave its test passing."""
    yield
    found, failed_callbacks[:] = list(failed_callbacks), []
    assert not found or request.node.get_closest_marker("callback_fails"), found


@pytest.fixture
def reloaded_here(monkeypatch):
    """An export checks its file in this process, since a new one takes seconds to import TensorFlow."""
    import keras
    import tensorflow as tf

    def reloaded(kind, path, inputs, in_a_new_process=exporting._reloaded):
        if kind == "onnx":
            return in_a_new_process(kind, path, inputs)
        values = list(inputs.values())
        loaded = keras.saving.load_model(path) if kind == "keras" else tf.saved_model.load(path)
        with tf.device("CPU"):
            return np.asarray((loaded if kind == "keras" else loaded.serve)(values if len(values) > 1 else values[0]))

    monkeypatch.setattr(exporting, "_reloaded", reloaded)


@pytest.fixture(scope="session", autouse=True)
def private_caches(tmp_path_factory):
    os.environ["GAN_DIST_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))
    os.environ["KERAS_HOME"] = str(tmp_path_factory.mktemp("keras"))


@pytest.fixture
def command(capfd):
    """Run a command in this process. Gives its status, and what it printed."""
    from gan_dist import cli

    def run(*words):
        capfd.readouterr()
        with pytest.raises(SystemExit) as exit:
            cli.run(cli._dispatch, [str(word) for word in words])
        return exit.value.code, "".join(capfd.readouterr())

    return run


@pytest.fixture
def refused(command):
    """Run a command that must be refused as a user's mistake. Gives the message."""

    def run(*words):
        status, text = command(*words)
        assert status == 2, text
        assert "Traceback" not in text and text.count("error:") == 1, text
        return text

    return run


@pytest.fixture
def refusal(tmp_path_factory, refused):
    """Why `prepare` refuses this data."""
    return lambda path, *more: refused("prepare", path, *more, "--out", tmp_path_factory.mktemp("out") / "a.npz")


@pytest.fixture
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("GAN_DIST_CACHE", str(folder := tmp_path_factory.mktemp("own-cache")))
    return folder
