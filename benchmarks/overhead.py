"""The fixed cost of a step, in calls of an empty tf.function: a DCGAN with almost no arithmetic, in the real loop."""

import json
import statistics
import tempfile
import timeit
from pathlib import Path
from typing import Any

import gan_dist
from gan_dist.runtime.quiet import import_tensorflow

import_tensorflow(lean=True)

import tensorflow as tf  # noqa: E402

TINY: dict[str, Any] = dict(image_size=16, width=1, depth=1, latent_size=2, batch_size=2, updates="alternating")
STEPS = 500


def seconds_a_step() -> float:
    with tempfile.TemporaryDirectory() as out:
        gan_dist.fit(
            **TINY, steps=8 * STEPS, log_every=STEPS, sample_every=0, checkpoint_every=0, device="cpu", out=out
        )
        lines = map(json.loads, Path(out, "metrics.jsonl").read_text().splitlines())
        return 2 / statistics.median(line["images_per_second"] for line in lines)


def seconds_a_call() -> float:
    empty, argument = tf.function(lambda x: x), tf.constant(0.0)
    return statistics.median(timeit.repeat(lambda: empty(argument), number=STEPS, repeat=9)) / STEPS


step, call = seconds_a_step(), seconds_a_call()
print(f"a step {1e6 * step:.0f} us, an empty call {1e6 * call:.0f} us, calls_a_step {step / call:.2f}")
