"""Every model's step lowers for a GPU, and what is lowered is the step."""

import re

import numpy as np
import pytest
from helpers import MODELS, TINY, job_for, slots, take_steps, vector, write_resnet
from lowering import lower

from gan_dist.protocol import registry

pytestmark = pytest.mark.slow
ON_THE_HOST = {"custom_call", "send", "recv", "infeed", "outfeed", "if", "case"}
"""A GPU hands a condition to the host too."""


@pytest.mark.parametrize("name", registry.built_in())
def test_the_step_lowers_with_nothing_for_the_host(name, tmp_path):
    more = {
        "dcgan": dict(design="mnist", augment="color,translation,cutout", r1=1, lazy_every=2, precision="float16"),
        "projected": TINY
        | dict(image_size=32, width=1, d_width=4, backbone=write_resnet(tmp_path / "net.safetensors")),
    }
    settings = MODELS.get(name, {}) | dict(model=name, precision="bfloat16") | more.get(name, {})
    text = lower(**settings).stablehlo("stablehlo")
    operations = set(re.findall(r"\bstablehlo\.(\w+)", text))
    assert "convolution" in operations and not operations & ON_THE_HOST
    assert not re.findall(r"\b(?:tf|mhlo)\.\w+\"?\(|tensor<[\dx]*\?", text)  # all is StableHLO, of fixed shapes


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
