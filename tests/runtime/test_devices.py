"""What a CPU and stand-ins can show of GPUs and TPUs."""

import ctypes
import re
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf
from helpers import MODELS, ROOT, TINY, flags, job_for, take_steps

import gan_dist
from gan_dist import nn
from gan_dist.distributed.agreement import VOTES
from gan_dist.distributed.cluster import join
from gan_dist.distributed.cluster.base import Cluster
from gan_dist.job import trial
from gan_dist.nn import context, random, uint64
from gan_dist.runtime import devices
from gan_dist.runtime.launcher import Launch
from gan_dist.step.buckets import Inputs

pytestmark = pytest.mark.cpu
RUN = ROOT / "tests/fixtures/release-1/dcgan/run"


@pytest.fixture
def gpus(monkeypatch):
    """Four GPUs, as TensorFlow and the driver would show them."""
    found = [tf.config.PhysicalDevice(f"/physical_device:GPU:{n}", "GPU") for n in range(4)]
    seen = SimpleNamespace(all=found, visible=found, growing=set())
    monkeypatch.setattr(devices, "_most_gpus", None)
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind: seen.all)
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: seen.visible)
    monkeypatch.setattr(tf.config, "set_visible_devices", lambda gpus, kind: setattr(seen, "visible", gpus))
    monkeypatch.setattr(tf.config.experimental, "set_memory_growth", lambda gpu, on: seen.growing.add(gpu))
    driver = SimpleNamespace(
        cuInit=lambda flags: 0,
        cuDeviceGet=lambda handle, ordinal: setattr(handle._obj, "value", ordinal),
        cuDeviceGetUuid_v2=lambda uuid, handle: setattr(uuid, "raw", bytes([handle.value] * 16)),
        cuDeviceTotalMem_v2=lambda size, handle: setattr(size, "raw", (2**34).to_bytes(8, sys.byteorder)),
    )
    monkeypatch.setattr(ctypes, "CDLL", {"libcuda.so.1": driver}.get)
    return seen


def test_each_local_rank_takes_its_own_gpu(gpus):
    devices.claim_gpus("auto", Launch("mpirun", 5, 8, 1, 4), every=False)
    assert gpus.visible == [gpus.all[1]] and gpus.all[1] in gpus.growing
    assert devices.gpu_uuids() == ["GPU-01010101-0101-0101-0101-010101010101"]
    devices.claim_gpus("auto", Launch("mpirun", 1, 2, 1, 2), every=True)
    assert gpus.visible == gpus.all[1::2]
    devices.claim_gpus("cpu", Launch(), every=False)
    assert gpus.visible == []
    with pytest.raises(gan_dist.UsageError, match="4 GPUs for 5 ranks"):
        devices.check_gpu_count("auto", 5)


def test_only_the_uuids_say_whether_ranks_share_a_gpu(capfd):
    def check(uuids, chosen, nccl):
        everyone = [([uuid], chosen) for uuid in uuids]
        join._check_gpus_unshared(SimpleNamespace(gather=lambda own: everyone, needs_own_gpu=nccl))
        return capfd.readouterr().err

    assert not check("abc", chosen=False, nccl=True)
    for chosen, nccl in ((True, True), (False, False)):
        with pytest.raises(gan_dist.UsageError, match="Ranks 0, 2 share a"):
            check("aba", chosen, nccl)
    assert "Ranks 0, 2 share a" in check("aba", chosen=True, nccl=False)


def test_loading_grows_memory_and_leaves_the_gpus_to_a_later_fit(gpus, monkeypatch):
    assert gan_dist.load(RUN, device="cpu").generate().shape == (1, 16, 16, 1)
    assert gpus.visible == gpus.all and gpus.growing == set(gpus.all)
    assert devices.for_inference("auto") == "GPU:0"

    def too_late(gpus, kind):
        raise RuntimeError("Visible devices cannot be modified after being initialized")

    monkeypatch.setattr(tf.config, "set_visible_devices", too_late)
    devices.claim_gpus("auto", Launch(), every=False)
    assert devices.gpus_in_use() == gpus.all[:1]
    devices.claim_gpus("cpu", Launch(), every=False)
    assert not devices.on_gpu()


@pytest.mark.parametrize("words", ["generate", "export --out a.keras", "translate x --out y", "evaluate"])
def test_every_use_of_a_run_takes_a_device(words, refused, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name, *rest = words.split()
    assert "sees no GPU" in refused(name, RUN, *rest, "--device", "gpu")


def test_float32_is_never_tf32():
    for use in (lambda: job_for(**TINY), lambda: gan_dist.load(RUN)):
        tf.config.experimental.enable_tensor_float_32_execution(True)
        use()
        assert not tf.config.experimental.tensor_float_32_execution_enabled()


def test_running_out_of_memory_names_the_remedy(tmp_path, monkeypatch, refused):
    def exhausted(*args):
        raise tf.errors.ResourceExhaustedError(None, None, "OOM when allocating tensor")

    monkeypatch.setattr(nn.Dense, "_multiply", exhausted)
    assert "--micro-batch 4" in refused("train", *flags(**TINY, out=tmp_path))
    assert "smaller --group-size" in refused("train", *flags(**TINY, micro_batch=2, out=tmp_path))


def test_draws_in_32_bits_are_those_in_64():
    def draws(key, first):
        with context.training(context.Pass(tf.constant(key), tf.constant(first), 3, 1)):
            return nn.uniform([501]).numpy(), random.random_bytes(6, 21).numpy()

    for key in (0, 2**64 - 1, 0x9E3779B97F4A7C15):
        for wide, narrow in zip(
            draws(np.uint64(key), np.int64(7)), draws(uint64.halves(key), np.int32(7)), strict=True
        ):
            np.testing.assert_array_equal(wide, narrow)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_the_step_for_a_tpu_has_only_its_types(name, monkeypatch):
    monkeypatch.setattr(Cluster, "accelerated", True)
    monkeypatch.setattr(Cluster, "on_tpu", True)
    more = dict(design="mnist", augment="color,translation,cutout") if name == "dcgan" else {}
    job = job_for(**MODELS[name] | more | dict(precision="bfloat16"))
    reals, votes = job.trainer.to_device(job.feed.read(0)[0]), np.zeros(len(VOTES), np.float32)
    inputs = tf.nest.map_structure(tf.constant, Inputs(*reals, np.int32(0), *job.trainer.outside_steps(2**63), votes))
    for phase in job.trainer.phases():
        program = tf.function(lambda phase, inputs: phase.gradients(inputs)[0], jit_compile=True, autograph=False)
        types = set(re.findall(r"\b(pred|[a-z]+\d+)\[", program.experimental_get_compiler_ir(phase, inputs)("hlo")))
        assert {"bf16", "u32"} <= types <= {"pred", "bf16", "f32", "s32", "u32"}


@pytest.mark.slow
def test_a_step_in_32_bits_is_the_same_step(monkeypatch):
    def losses():
        return take_steps(job_for(**MODELS["cyclegan"], eager=True), 3)[-1].outcomes[0].losses

    plain = losses()
    monkeypatch.setattr(Cluster, "on_tpu", True)
    assert losses() == plain


def test_a_gpu_that_only_the_driver_sees_is_loud(tmp_path, monkeypatch, command):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: Imaginary 9000 (UUID: 1)'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert "THE GPU IS NOT USED" in command("train", "--dry-run", "--max-images", 9, "--out", tmp_path / "run")[1]
    status, text = command("doctor")
    assert status == 1 and "Imaginary 9000" in text and "and-cuda" in text


@pytest.mark.slow
def test_the_doctor_finds_a_device_that_computes_another_gradient(monkeypatch, command):
    monkeypatch.setattr(trial, "_SECONDS", 0)
    monkeypatch.setattr(Cluster, "allreduce", lambda self, x: x if isinstance(self, trial._OneCpu) else 1.05 * x)
    status, text = command("doctor", "--train")
    assert status == 1 and "by 5.0e-02 of its norm" in text and "another gradient" in text and "images/s" in text
