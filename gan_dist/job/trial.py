"""A few steps on the devices and ranks at hand, for `doctor --train`. Nothing is written."""

import contextlib
import tempfile
import time
from typing import Any

import numpy as np
import tensorflow as tf

from gan_dist import console
from gan_dist.distributed.agreement import Vote
from gan_dist.distributed.cluster.base import Cluster
from gan_dist.distributed.supervision.watchdog import Watchdog
from gan_dist.job.prepare import Job, prepare
from gan_dist.job.request import Request
from gan_dist.job.stepping import Lockstep
from gan_dist.run_storage.folder import RunFolder
from gan_dist.runtime import devices
from gan_dist.step import replicas

_TOLERANCE = 0.01
"""Rounding turns a few activations on or off, which changes a gradient by up to about a tenth of this tolerance."""
_BATCH_A_WORKER, _WARM_UP, _SECONDS = 64, 3, 3.0


class _OneCpu(Cluster):
    accelerated = False


def try_training(cluster: Cluster, watchdog: Watchdog) -> list[str]:
    """All ranks call this together. Prints what it measures, and returns the problems."""
    devices.use_whole_float32()
    preset = "radford" if any(cluster.gather(cluster.accelerated)) else "default"
    shared = dict(preset=preset, batch_size=_BATCH_A_WORKER * cluster.workers, updates="simultaneous", max_images=1024)
    with devices.placement():
        found = _first_gradient(_job(cluster, **shared, precision="float32"))
        difference = cluster.on_chief(lambda: _difference_from_cpu(found, shared))
        console.say(
            f"training: the first gradient differs from that of one CPU process by {difference:.1e} of its norm"
        )
        _time(_job(cluster, **shared, profile=cluster.size > 1), watchdog)
    if difference < _TOLERANCE:
        return []
    return ["These devices compute another gradient than a CPU. To find the cause, try one rank, and --device cpu."]


def _job(cluster: Cluster, **settings: Any) -> Job:
    with tempfile.TemporaryDirectory() as out:
        return prepare(
            Request(lambda schema, strict: settings | {"out": out, "dry_run": True}), RunFolder(out), cluster
        )


def _first_gradient(job: Job) -> np.ndarray:
    """The first gradient times a constant, read from Adam's first moment after one step."""
    job.trainer.take_step([job.trainer.to_device(reals) for reals in job.feed.read(0)])
    tensors = sorted((replicas.collect(job.trainer)[0] | replicas.sharded_slots(job.trainer)).items())
    return np.concatenate([[], *(values.ravel() for name, values in tensors if name.endswith("/momentum"))])


def _difference_from_cpu(found: np.ndarray, settings: dict[str, Any]) -> float:
    with tf.device("CPU:0"):
        expected = _first_gradient(_job(_OneCpu(), **settings, precision="float32", micro_batch=_BATCH_A_WORKER))
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def _time(job: Job, watchdog: Watchdog) -> None:
    s = job.settings
    with contextlib.closing(Lockstep(job, watchdog, job.settings.steps)) as stepping:
        for _ in range(_WARM_UP):
            stepping.advance(Vote.NONE, s.steps)
        stepping.reports(wait=True)
        began = time.perf_counter()
        while not stepping.advance(Vote.PAUSE if time.perf_counter() - began > _SECONDS else Vote.NONE, s.steps):
            pass
        reports = stepping.reports(wait=True)
        seconds = time.perf_counter() - began
    waited = sum(report.seconds.get("exchange", 0.0) for report in reports)
    console.say(
        f"training: dcgan, preset {s.preset}, batch {s.batch_size}, {s.precision}: "
        f"{len(reports) * s.batch_size / seconds:.0f} images/s, {waited / seconds:.0%} of the time in the all-reduce"
    )
