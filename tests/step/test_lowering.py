"""Every model's step lowers for a GPU, and what is lowered is the step."""

import os
import re
import sys

import numpy as np
import pytest
import tensorflow as tf
from helpers import HIDE_EXTRAS, MODELS, TINY, finish, job_for, slots, take_steps, vector, write_resnet, write_vgg
from lowering import lower

from gan_dist.distributed.agreement import Vote
from gan_dist.distributed.cluster.base import Cluster
from gan_dist.protocol import registry
from gan_dist.step import division

pytestmark = pytest.mark.slow
ON_THE_HOST = {"custom_call", "send", "recv", "infeed", "outfeed", "if", "case"}
"""A GPU hands a condition to the host too."""


@pytest.mark.parametrize("name", registry.built_in())
def test_the_step_lowers_with_nothing_for_the_host(name, tmp_path):
    more = {
        "dcgan": dict(design="mnist", augment="color,translation,cutout", r1=1, lazy_every=2, precision="float16"),
        "cyclegan": dict(identity_weight=5),
        "upscaler": dict(pixel_steps=0, sharpen=True, perceptual_weight=1, backbone=write_vgg(tmp_path / "vgg")),
        "projected": TINY
        | dict(image_size=32, width=1, d_width=4, backbone=write_resnet(tmp_path / "net.safetensors")),
    }
    settings = MODELS.get(name, {}) | dict(model=name, precision="bfloat16") | more.get(name, {})
    lowered = lower(**settings)
    assert lowered.is_one_program or name == "biggan"  # whose discriminator takes two updates a step
    text = lowered.stablehlo("stablehlo")
    operations = set(re.findall(r"\bstablehlo\.(\w+)", text))
    assert "convolution" in operations and not operations & ON_THE_HOST
    assert not re.findall(r"\b(?:tf|mhlo)\.\w+\"?\(|tensor<[\dx]*\?", text)  # all is StableHLO, of fixed shapes


def programs_of(job, count):
    """The XLA programs that the step calls, if it is not one itself."""
    reals = [job.trainer.to_device(reals) for reals in job.feed.read(0)]
    step = tf.function(lambda *args: job.trainer.program(count).step(*args)[0], autograph=False)
    graph = step.get_concrete_function(reals, *job.trainer.controls(Vote.NONE, count)).graph
    return [op for op in graph.get_operations() if op.node_def.attr["_XlaMustCompile"].b]


def test_on_several_gpus_stylegan2_is_few_programs(monkeypatch):
    for name, value in dict(accelerated=True, overlaps=True, compiles_steps=False).items():
        monkeypatch.setattr(Cluster, name, value)
    monkeypatch.setattr(division, "_LEAST_BUCKET", 16)
    assert 8 < len(programs_of(job_for(**MODELS["stylegan2"], updates="alternating"), 0)) <= 14


def test_under_bitwise_adas_gradient_scatters_only_integers():
    """XLA's deterministic mode makes any other scatter a serial loop."""
    settings = TINY | dict(augment="ada", r1=1, batch_size=2)
    for bitwise, kind in ((True, "i64"), (False, "f32")):
        text = lower(**settings, bitwise=bitwise).stablehlo("stablehlo")
        assert set(re.findall(r'"stablehlo\.scatter".*?\}\) : .*?-> tensor<\d+x(\w+)>', text, re.DOTALL)) == {kind}


def test_a_later_start_loads_what_xla_compiled_unless_it_is_cut_short(tmp_path):
    def start():
        finish(
            [sys.executable, "-c", HIDE_EXTRAS + program], tmp_path, env={"GAN_DIST_CACHE": str(tmp_path / "my cache")}
        )
        (path,) = tmp_path.rglob("*.pb")
        return path, path.stat().st_ino, path.stat().st_size

    program = (
        "from gan_dist.job import compile_cache; compile_cache.use('CPU', ()); import tensorflow as tf;"
        "assert tf.function(lambda x: 2 * x, jit_compile=True, autograph=False)(tf.ones(9)).numpy().sum() == 18"
    )
    path, _, size = first = start()
    assert start() == first
    os.truncate(path, size // 2)
    assert start()[2] == size


def test_the_lowered_step_is_the_step():
    lowered, job = lower(**TINY), job_for(**TINY)
    losses = take_steps(job, 1)[0].outcomes[0].losses
    *state, report = lowered.step(*lowered.state.values(), *lowered.batch)
    after = {
        name.split("/", 2)[2]: x.numpy() for name, x in zip(lowered.state, state, strict=True) if "momentum" in name
    }
    expected = vector(slots(job))
    found = vector({name.removesuffix("/momentum"): value for name, value in after.items()})
    assert np.linalg.norm(found - expected) < 1e-3 * np.linalg.norm(expected)
    assert report[1:3].numpy() == pytest.approx(list(losses.values()), rel=1e-4)
