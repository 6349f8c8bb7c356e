"""The result does not depend on the cluster: real ranks against one process."""

import json
import re
import shutil
import socket
import sys

import numpy as np
import pytest
from helpers import (
    MODELS,
    PROGRAMS,
    ROOT,
    TINY,
    differing,
    finish,
    fit_on_ranks,
    metrics,
    on_ranks,
    started,
    tensors,
    vector,
    write_images,
)

import gan_dist
from gan_dist.run_storage.folder import RunFolder

pytestmark = [pytest.mark.slow, pytest.mark.cpu, pytest.mark.as_shipped]

# Batch norm in both networks, and dropout and augmentation in one variant each.
FLOAT = TINY | dict(steps=3, checkpoint_every=1, flip=True, augment="translation,cutout", sample_every=0)
LONGER = FLOAT | dict(steps=20, precision="bfloat16", log_every=1, checkpoint_every=5, sample_every=10)
BITWISE = TINY | dict(steps=20, bitwise=True, design="celeba", updates="alternating", max_images=13)
FAULTY = dict(model=PROGRAMS / "faulty_gan.py")
LEAST = FAULTY | dict(steps=20, bitwise=True, max_images=13)
OTHERS = {
    "cyclegan": MODELS["cyclegan"] | dict(steps=10),
    "biggan": MODELS["biggan"] | dict(steps=4),
    "style-alae": MODELS["style-alae"] | dict(steps=12),
    "pix2pix": MODELS["pix2pix"] | dict(steps=4, image_size=64, depth=6, jitter=1.1, flip=True, crop="random"),
    "stylegan2": MODELS["stylegan2"] | dict(steps=6, ada_target=0, ada_images=40, lazy_every=2),
    "r3gan": MODELS["r3gan"] | dict(steps=5, augment="ada", ada_p=0.8, ada_cutout=True),
    "subclass": MODELS["stylegan2"]
    | dict(model=ROOT / "examples/consistency.py", steps=3, augment="none", lazy_every=1, path_weight=0)
    | dict(init_from=ROOT / "tests/fixtures/release-2/stylegan2/run", eager=True),
    **{
        name: dict(model=PROGRAMS / "any_optimizer.py", optimizer=name, steps=4)
        for name in ("Lamb", "Nadam", "Muon", "accumulating")
    },
    "upscaler": MODELS["upscaler"] | dict(steps=4, degrade="real", sharpen=True, patches_per_image=2),
    "wgan-gp": TINY | dict(steps=4, loss="wgan-gp", n_critic=2, r1=1, lazy_every=2),
    "kl": MODELS["autoencoder"] | dict(steps=4, d_start=2),
    "vq": MODELS["autoencoder"] | dict(steps=4, latent="vq"),
    "cut": MODELS["cut"] | dict(steps=3, flip_equivariance=True),
    "autoencoder": dict(model=PROGRAMS / "autoencoder.py"),
    "dragan": TINY | dict(steps=4, loss="dragan"),
}
# These change their worker count at a pause. The pool is full after 2 steps, and the fade is steps 3 to 5.
THREE_THEN_ONE = {"cyclegan": 6, "subclass": 2, "upscaler": 3, "kl": 1, "vq": 3, "cut": 2}
ONE_THEN_TWO = {"stylegan2": 3, "pix2pix": 2, "style-alae": 4, "r3gan": 2}
PAUSES = THREE_THEN_ONE | ONE_THEN_TWO
UNPAUSED = [model for model in OTHERS if model not in PAUSES]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Every run that the tests compare, in as few launches as may be."""
    root = tmp_path_factory.mktemp("runs")

    def run(name, settings, **more):
        return settings | more | {"out": root / name}

    def other(model, name, **more):
        return run(f"{model}-{name}", OTHERS[model], bitwise=True, sample_every=0, **more)

    for model in OTHERS:
        whole = gan_dist.fit(**other(model, 1, checkpoint_every=PAUSES.get(model, 0), keep_checkpoints=9))
        if model in ONE_THEN_TWO:  # as if it had been killed after the checkpoint of the pause
            for step, path in RunFolder(shutil.copytree(whole, root / f"{model}-resumed")).checkpoints().items():
                if step > PAUSES[model]:
                    path.unlink()
    for rank in range(3):
        write_images(root / f"data{rank}", ["a.png", "b.png", "c.png"][: 2 + (rank == 2)])
    launches = {
        (4, "horovodrun"): [run("float-4", FLOAT), run("bitwise-resumed", BITWISE, stop_at=7)],
        (3, "horovodrun"): [
            run("float-3", FLOAT),
            run("bitwise-horovod", BITWISE, comm="horovod"),
            run("bitwise-sharded", BITWISE),
            run("hidden-{rank}", LEAST, stop_at=3),
            run("hidden-{rank}", LEAST),
            run("crowded", TINY, batch_size=4, refused=True),
            run("unlike", TINY, data=root / "data{rank}", refused=True),
            run("drift", FAULTY, fault="drift", steps=6, checkpoint_every=2, refused=True),
            run("rounding", FAULTY, fault="round", steps=8, checkpoint_every=2),
            run("bitwise-mpi", BITWISE, comm="mpi"),
            run("float-compressed-mpi", FLOAT, comm="mpi", compress="float16"),
            other("upscaler", "streamed", stream=True),
            *(other(model, "resumed", stop_at=pause) for model, pause in THREE_THEN_ONE.items()),
        ],
        (2, "gloo"): [
            run("float-2", FLOAT, comm="horovod"),
            run("float-compressed", FLOAT, compress="float16"),
            run("bitwise-resumed", BITWISE),
            run("no-mpi", TINY, sync="async-sgd", refused=True),
            *(other(model, 2) for model in UNPAUSED),
            *(other(model, "resumed") for model in ONE_THEN_TWO),
            run("unbroken", LONGER),
            run("paused", LONGER, stop_at=10),
            run("paused", LONGER),
            run("float-overlapped", FLOAT, comm="horovod", overlap=True),
            run("float-overlapped-xla", FLOAT, xla=True),
        ],
        (2, "mpirun"): [run("float-tf", FLOAT, comm="tf"), run("bitwise-tf", BITWISE, comm="tf")],
    }
    logs = {key: fit_on_ranks(key[0], batch, root, key[1]) for key, batch in launches.items()}
    alone = [
        run("start", FLOAT, steps=0),
        run("float-1", FLOAT),
        run("float-micro", FLOAT, micro_batch=6),
        run("bitwise-1", BITWISE),
        run("least-1", LEAST),
    ]
    for settings in [*alone, *(other(model, "resumed") for model in THREE_THEN_ONE)]:
        gan_dist.fit(**settings)
    on_devices = [
        run("float-mirrored", FLOAT, comm="tf"),
        run("cyclegan-mirrored", OTHERS["cyclegan"], comm="tf", bitwise=True),
        run("float-mirrored-xla", FLOAT, comm="tf", xla=True, test_data=root / "data0"),
    ]
    arguments = [PROGRAMS / "mirrored.py", PROGRAMS / "fit_all.py", json.dumps(on_devices, default=str)]
    logs["mirrored"] = finish([sys.executable, *arguments], root)
    return root, logs


def assert_near(run, root, tolerance=1e-3):
    start, one, other = (vector(tensors(path, prefix="network")) for path in (root / "start", root / "float-1", run))
    assert np.linalg.norm(other - one) < tolerance * np.linalg.norm(one - start)
    # After one step, Adam's momentum is a fixed multiple of the raw gradient.
    for suffix in ("momentum", "moving_variance"):
        one, other = (vector(tensors(path, 1), suffix) for path in (root / "float-1", run))
        assert np.linalg.norm(other - one) < tolerance / 10 * np.linalg.norm(one)


@pytest.mark.parametrize(
    "name", ["2", "3", "4", "micro", "mirrored", "mirrored-xla", "tf", "overlapped", "overlapped-xla"]
)
def test_float32_agrees_with_one_process(runs, name):
    root, _ = runs
    assert_near(root / f"float-{name}", root)
    assert metrics(root / f"float-{name}")[-1]["loss/d"] == pytest.approx(
        metrics(root / "float-1")[-1]["loss/d"], rel=1e-4
    )


@pytest.mark.parametrize("name", ["compressed", "compressed-mpi"])
def test_compression_rounds_the_gradient_and_no_more(runs, name):
    one, other = (vector(tensors(runs[0] / f"float-{run}", 1), "momentum") for run in ("1", name))
    assert 1e-5 < np.linalg.norm(other - one) / np.linalg.norm(one) < 2e-3


@pytest.mark.parametrize("name", ["horovod", "sharded", "mpi", "tf", "resumed"])
def test_bitwise_is_identical(runs, name):
    assert not differing(tensors(runs[0] / f"bitwise-{name}"), tensors(runs[0] / "bitwise-1"))


def test_ranks_resume_a_run_that_only_the_chief_can_see(runs):
    assert not differing(tensors(runs[0] / "hidden-0"), tensors(runs[0] / "least-1"))


@pytest.mark.parametrize(
    "name", [*(f"{m}-2" for m in UNPAUSED), *(f"{m}-resumed" for m in PAUSES), "cyclegan-mirrored", "upscaler-streamed"]
)
def test_bitwise_is_identical_for_every_model(runs, name):
    assert not differing(tensors(runs[0] / name), tensors(runs[0] / f"{name.rpartition('-')[0]}-1"))


def test_the_pauses_came_with_a_full_pool_and_in_a_fade(runs):
    assert tensors(runs[0] / "cyclegan-resumed", 6)["state/pool_a/counts/rows"].sum() == 6
    assert tensors(runs[0] / "style-alae-resumed", 4)["state/stage"] == 1
    assert re.findall(r"resuming at (\d+)", runs[1][2, "gloo"]) == ["7", *map(str, ONE_THEN_TWO.values()), "10"]


def test_a_pause_changes_no_bit_on_the_same_ranks(runs):
    assert not differing(tensors(runs[0] / "paused"), tensors(runs[0] / "unbroken"))
    assert [line["step"] for line in metrics(runs[0] / "paused")] == list(range(1, 21))


def test_each_launcher_gets_its_library_and_the_chief_alone_speaks(runs):
    root, logs = runs
    assert "over Horovod (MPI) and shared memory" in logs[4, "horovodrun"]
    assert "over Horovod (Gloo)\n" in logs[2, "gloo"] and "over Horovod (Gloo) and shared memory" in logs[2, "gloo"]
    assert "over MPI" in logs[3, "horovodrun"] and "MultiWorkerMirroredStrategy" in logs[2, "mpirun"]
    assert "1 of 2 devices" in logs["mirrored"]
    assert all(line.startswith("[1,0]<stdout>") for line in logs[4, "horovodrun"].splitlines())
    assert [path.name for path in root.glob("hidden-*")] == ["hidden-0"]


@pytest.mark.parametrize(
    ("launch", "name", "message"),
    [
        ((3, "horovodrun"), "crowded", "status 2: There are 3 workers"),
        ((3, "horovodrun"), "unlike", "status 2: The ranks see different data .rank 0, 1: 2 images.*rank 2: 3 images"),
        ((2, "gloo"), "no-mpi", "status 2: async-sgd needs MPI"),
    ],
)
def test_all_ranks_refuse_together(runs, launch, name, message):
    assert len(re.findall(message, runs[1][launch])) == launch[0] and not (runs[0] / name).exists()


def test_replicas_that_differ_are_saved_and_stop_the_run(runs):
    assert len(re.findall("status 1: The replicas have drifted apart.* on rank 1 ", runs[1][3, "horovodrun"])) == 3
    assert gan_dist.load(runs[0] / "drift").step == 4


def test_replicas_that_round_differently_are_repaired_and_counted(runs):
    assert runs[1][3, "horovodrun"].count("That is rounding") == 1
    assert [(line["step"], line["drift_repairs"]) for line in metrics(runs[0] / "rounding")] == [(8, 3)]


def test_workers_from_tf_config(runs, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as two:
        cluster = {"worker": [f"127.0.0.1:{server.getsockname()[1]}" for server in (one, two)]}
    envs = [
        {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})} for index in (0, 1)
    ]
    program = [sys.executable, PROGRAMS / "fit_all.py", json.dumps([FLOAT | {"out": str(tmp_path / "run")}])]
    with started(program, tmp_path / "second.log", envs[1]) as second:
        finish(program, tmp_path, env=envs[0], timeout=120)
        assert second.wait(30) == 0
    assert_near(tmp_path / "run", runs[0])


@pytest.mark.parametrize("launcher", ["horovodrun", "gloo"])
def test_a_mistake_under_a_launcher_is_one_message_and_status_2(tmp_path, launcher):
    text = finish(on_ranks(2, "-m", "gan_dist.train", "--seed", "x", launcher=launcher), tmp_path, status=2)
    assert text.count("--seed must be") == 1 and "Traceback" not in text


def test_ranks_that_the_library_cannot_see_never_run_alone(tmp_path):
    foreign = {"PMI_RANK": "0", "PMI_SIZE": "4"}
    text = finish([sys.executable, "-m", "gan_dist.train", "--out", tmp_path / "run"], tmp_path, status=2, env=foreign)
    assert "started 4 ranks, but MPI sees 1" in text and not (tmp_path / "run").exists()
