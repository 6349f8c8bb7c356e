"""A snapshot of the size of ffhq.pkl, in the fixtures' layout. `pytest -s` shows the memory that it takes."""

import re
import sys

import numpy as np
import pytest
from helpers import HIDE_EXTRAS, finish
from pickling import write_snapshot

from gan_dist.run_storage.published import stylegan2

MEASURE = """
import sys, gan_dist.nn
def peak(): return next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print("imported", peak())
run = gan_dist.load(sys.argv[1])
print("opened", peak())
assert run.generate().shape == (1, 1024, 1024, 3)
print("drawn", peak())
"""


@pytest.mark.slow
@pytest.mark.cpu
def test_opening_takes_three_times_the_file_and_a_picture_3_gb(tmp_path):
    shape, rng = stylegan2.Shape(1024, 3, 512, 512, 32768, 512, 8, 0), np.random.default_rng(0)
    g, d = (
        {slot.theirs: np.asarray(rng.standard_normal(slot.shape, np.float32)) for slot in slots}
        for slots in (stylegan2._generator_slots(shape), stylegan2._discriminator_slots(shape, True, 0))
    )
    path = write_snapshot(tmp_path / "large.pkl", G=g, D=d, G_ema=g)
    env = {"ONEDNN_MAX_CPU_ISA": "AVX2", "ONEDNN_VERBOSE": "1"}
    size, text = path.stat().st_size, finish([sys.executable, "-c", HIDE_EXTRAS + MEASURE, path], tmp_path, env=env)
    path.unlink()
    peaks = {name: 1024 * int(count) for name, count in re.findall(r"(\w+) VmHWM:\s+(\d+)", text)}
    print(f"a file of {size:,} bytes; the peak of the whole process:", {name: f"{x:,}" for name, x in peaks.items()})
    assert size > 380e6 and peaks["opened"] - peaks["imported"] <= 3 * size and peaks["drawn"] < 3e9
    assert "convolution,ref" not in text  # oneDNN's reference code, which needs many minutes for this image
