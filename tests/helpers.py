"""Tiny settings, real launches, and reading what they leave."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image

from gan_dist.errors import UsageError
from gan_dist.run_storage.folder import open_checkpoint
from gan_dist.runtime.quiet import UNNEEDED

ROOT = Path(__file__).parent.parent
PROGRAMS = Path(__file__).parent / "programs"
TINY = dict(image_size=16, width=4, latent_size=8, batch_size=8, group_size=2, max_images=40, precision="float32")
MODELS = {
    "dcgan": TINY,
    "cyclegan": dict(model="cyclegan", image_size=16, width=4, blocks=1, d_depth=1, pool_size=6, max_images=20),
    "biggan": TINY | dict(model="biggan", image_size=32, most_width=8, embedding=4),
    "style-alae": TINY | dict(model="style-alae", image_size=8, most_width=8, mapping_layers=1, d_layers=1),
    "stylegan2": TINY | dict(model="stylegan2", image_size=8, most_width=4, lazy_every=4, path_every=2),
    "r3gan": TINY | dict(model="r3gan", image_size=8, most_width=16, base=64, ramp_images=40),
    "pix2pix": dict(model="pix2pix", image_size=32, width=2, max_images=20, precision="float32"),
    "upscaler": dict(model="upscaler", image_size=16, width=4, blocks=1, d_width=2, batch_size=4, max_images=20),
}
MODELS["cut"] = dict(model="cut", image_size=16, width=2, blocks=1, d_depth=1, max_images=20, precision="float32")
MODELS["autoencoder"] = dict(
    model="autoencoder", image_size=16, width=4, multipliers="1,2", codes=8, d_width=2, d_depth=1
)
MODELS["autoencoder"] |= dict(batch_size=8, group_size=2, d_start=1, lpips_weight=0, max_images=20, precision="float32")
MODELS["upscaler"] |= dict(perceptual_weight=0, pixel_steps=1, precision="float32")
MODELS["cyclegan"] |= dict(identity_weight=0, precision="float32")
del MODELS["stylegan2"]["width"], MODELS["r3gan"]["width"]
LAUNCHERS = {"horovodrun": ["horovodrun"], "gloo": ["horovodrun", "--gloo"], "mpirun": ["mpirun", "--oversubscribe"]}
HIDE_EXTRAS = f"import gc, sys; gc.set_threshold(50_000); sys.modules.update(dict.fromkeys({UNNEEDED}));"
"""The development extras and the garbage collector would double a plain program's time to import Keras."""
SCRIPT = ["-c", HIDE_EXTRAS + "import runpy; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"]
"""Python's arguments before the path of such a program."""


def flags(**settings):
    words = []
    for name, value in settings.items():
        words += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
    return words


@contextlib.contextmanager
def started(command, log, env=None, **options):
    """A job in the background, of which nothing is left afterwards."""
    mark = {"GAN_DIST_TEST_JOB": str(log)}
    with open(log, "w") as file:
        job = subprocess.Popen(
            [str(word) for word in command],
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=subprocess.STDOUT,
            env=os.environ | (env or {}) | mark,
            start_new_session=True,
            **options,
        )
    try:
        yield job
    finally:
        for process in processes_of(log):
            with contextlib.suppress(psutil.Error):
                process.kill()
            # Open MPI refuses to start where a killed launcher with the same pid has left its folder.
            shutil.rmtree(Path(tempfile.gettempdir(), f"ompi.{process.pid}"), ignore_errors=True)
        job.kill()
        job.wait()


def processes_of(log):
    """The living processes of the job that `started` began with this log, orphans too."""
    found = psutil.process_iter(["environ"])
    return [process for process in found if (process.info["environ"] or {}).get("GAN_DIST_TEST_JOB") == str(log)]


def ranks_of(log):
    ranks = {}
    for process in processes_of(log):
        env = process.info["environ"]
        with contextlib.suppress(psutil.Error):
            if (rank := env.get("OMPI_COMM_WORLD_RANK", env.get("HOROVOD_RANK"))) and "python" in process.name():
                ranks[int(rank)] = process
    return ranks


def on_ranks(count, *arguments, launcher="horovodrun"):
    return [*LAUNCHERS[launcher], "-np", count, sys.executable, *arguments]


def finish(command, folder, status=0, env=None, timeout=600, callback_fails=False, **options):
    """Run to the end, and return the output."""
    log = Path(folder, f"{time.monotonic_ns()}.log")
    with started(command, log, env, **options) as job, contextlib.suppress(subprocess.TimeoutExpired):
        job.wait(timeout)
    assert job.returncode == status, log.read_text()
    assert callback_fails or "Training is not affected, but" not in log.read_text(), log.read_text()
    return log.read_text()


def fit_on_ranks(count, runs, folder, launcher="horovodrun", **options):
    """Several runs in one launch, since starting the ranks is most of the cost."""
    command = on_ranks(count, PROGRAMS / "fit_all.py", json.dumps(runs, default=str), launcher=launcher)
    return finish(command, folder, **options)


def wait_until(condition, seconds, log=None):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, Path(log).read_text() if log else "timed out"
        time.sleep(0.05)


def skip_if_offline(message):
    if "could not be had" in message:
        pytest.skip(message)


@contextlib.contextmanager
def skipped_if_offline():
    """For what downloads pretrained weights."""
    try:
        yield
    except UsageError as error:
        skip_if_offline(str(error))
        raise


def tensors(run, step="last", prefix=""):
    return {name: value for name, value in open_checkpoint(run, step).tensors.items() if name.startswith(prefix)}


def differing(one, other):
    assert one.keys() == other.keys() and one
    return [name for name in one if one[name].tobytes() != other[name].tobytes()]


def vector(named, suffixes=("kernel", "bias", "gamma", "beta")):
    return np.concatenate([value.ravel() for name, value in sorted(named.items()) if name.endswith(suffixes)])


def metrics(run):
    path = Path(run, "metrics.jsonl")
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def noise(seed, *shape):
    return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)


def write_images(folder, names, size=(20, 20)):
    for seed, name in enumerate(names):
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(noise(seed, *size, 3)).save(path)
    return Path(folder)


def job_for(model_class=None, **settings):
    """A job that is ready to step, with no run folder unless `out` is given."""
    from gan_dist.job.prepare import connect, prepare
    from gan_dist.job.request import Request
    from gan_dist.run_storage.folder import RunFolder

    request = Request(lambda schema, strict: {"out": "never-written"} | settings, model_class)
    return prepare(request, RunFolder(request.general()["out"]), connect(request))


def take_steps(job, count):
    reports = []
    for _ in range(count):
        job.trainer.take_step([job.trainer.to_device(reals) for reals in job.feed.read(job.state.step)])
        reports += job.trainer.reports(wait=True)
    return reports


def slots(job, role="momentum", optimizer=None):
    """After one step, Adam's momentum is a multiple of the gradient, and with a first decay of 0 the gradient."""
    return {
        name.removesuffix(f"/{role}"): slot.numpy()
        for owner, own in job.state.slots.items()
        for name, slot in own.items()
        if name.endswith(role) and optimizer in (None, owner)
    }


def iterations(job):
    return {name: int(own["iteration"]) for name, own in job.state.slots.items()}


def settings_of(name, workers=1, **given):
    from gan_dist.protocol import registry
    from gan_dist.settings.layers import Layers, merge

    model = registry.find(name)
    return merge(model.Settings, model.presets, Layers(flags=given), workers)


def model_of(run):
    from gan_dist.inference.trained import open_trained

    return open_trained(run).model


def in_pass(size, group_size=1, first=0, key=1, **options):
    import tensorflow as tf

    from gan_dist.nn import context

    return context.training(context.Pass(tf.constant(key, tf.uint64), np.int64(first), size, group_size, **options))


def write_vgg(path, widths=(2, 2, 0, 2, 2, 0, 2, 2, 2, 0, 2, 2, 2, 0, 2, 2, 2)):
    """By default a narrow VGG16. Returns the path."""
    import seeded
    from safetensors.numpy import save_file

    save_file(seeded.vgg(widths), path)
    return path


def write_resnet(path, bottleneck=False, seed=0):
    """A narrow ResNet with random weights, under torchvision's names. Returns the path."""
    from safetensors.numpy import save_file

    random, stored = np.random.default_rng(seed), {}

    def add(conv, norm, inputs, outputs, size):
        stored[f"{conv}.weight"] = random.normal(0, (inputs * size**2) ** -0.5, (outputs, inputs, size, size))
        for role in ("weight", "bias", "running_mean", "running_var"):
            stored[f"{norm}.{role}"] = random.uniform(0.5, 1.5, outputs) - (role in ("bias", "running_mean"))

    add("conv1", "bn1", 3, inputs := 5, 7)
    for stage, index in np.ndindex(4, 2):
        name, width = f"layer{stage + 1}.{index}", 5 + stage + bottleneck
        for number, size in enumerate((1, 3, 1) if bottleneck else (3, 3), start=1):
            add(f"{name}.conv{number}", f"{name}.bn{number}", inputs if number == 1 else width, width, size)
        if inputs != width:
            add(f"{name}.downsample.0", f"{name}.downsample.1", inputs, width, 1)
        inputs = width
    save_file({name: value.astype(np.float32) for name, value in stored.items()}, path)
    return path
