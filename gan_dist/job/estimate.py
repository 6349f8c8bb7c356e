"""A job's peak memory, on the host and on the GPU. `make rehearse` compares it with the measured one."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import tensorflow as tf

from gan_dist.inference.averaged import needs_measuring
from gan_dist.job import memory
from gan_dist.job.prepare import Job
from gan_dist.output.pictures import MOST_SAMPLE_PIXELS
from gan_dist.runtime import devices, hardware
from gan_dist.runtime.footprint import Footprint
from gan_dist.runtime.launcher import detect
from gan_dist.step.state import Kind

_PROCESS, _LIBRARIES = 0.4 * 2**30, 0.4 * 2**30
"""Python's and TensorFlow's own memory, with the traced graphs; and their code, which a host's ranks share."""
_USUAL_TENSORS, _GRAPH_OF_A_TENSOR = 200, 6 * 2**20
"""Each further trained tensor lengthens the graphs, of which TensorFlow keeps many copies. Measured on RRDB's 702."""
_CUDA = 2 * 2**30
"""What CUDA's libraries add to a process."""
_ON_CPUS, _UNDER_XLA = 1.25, 1.0
"""A step's peak over that of its graph. The CPU's allocator leaves gaps. XLA mostly needs less, but not for R3GAN."""
_LEAST_ROOM = 0.05
_FEATURES = {"builtin": (0, 416), "dinov2": (0.2 * 2**30, 384)}
"""The bytes that a feature network takes, and the length of its features."""
_OTHER_FEATURES = (0.4 * 2**30, 2048)


class Estimate(NamedTuple):
    place: str
    parts: dict[str, float]
    """Bytes, by what they are for."""
    scaling: float
    """The bytes among them that grow with the samples of a pass."""
    limit: int
    preferred: float
    """The share of `limit` to plan for."""
    doubtful: float = 0.0
    """The bytes that it may well not need, and that no run is refused for."""

    @property
    def total(self) -> float:
        return sum(self.parts.values())

    def scale_to_fit(self, share: float) -> float:
        """The factor on the samples of a pass at which `total` is this share of the limit.

        Where the rest alone is near that share, the samples still get a little room: cutting them would gain nothing.
        """
        rest = self.total - self.scaling
        room = max(share * self.limit - rest, min(_LEAST_ROOM * self.limit, (self.limit - rest) / 2))
        return room / self.scaling if self.scaling else math.inf

    def __str__(self) -> str:
        parts = ", ".join(f"{name} {size / 2**30:,.1f}" for name, size in self.parts.items() if size >= 2**30 / 20)
        return f"about {self.total / 2**30:,.1f} GiB of {self.place}'s {self.limit / 2**30:,.1f} ({parts})"


def estimate(job: Job, step: Footprint, samples: int) -> list[Estimate]:
    """`step` is that of `samples` at once."""
    s, state, cluster, model = job.settings, job.state, job.cluster, job.state.model
    ranks = detect().local_size * memory.planned_ranks(s, cluster)
    has_chief = float(cluster.rank - detect().local_rank == 0)
    weights, trained = _bytes(state.weights.values()), _bytes(state.variables(Kind.TRAINED).values())
    saved = _bytes(state.variables(Kind.SAVED | Kind.SHARDED).values())
    held = ranks * (saved + _bytes(state.variables(Kind.FROZEN).values()))
    if job.trainer.sharding:  # each rank has a part of the moments, and there are buffers for gradients and changes
        held += (5 - ranks) * trained

    on_device = devices.on_gpu() or cluster.on_tpu
    activations = step.peak * (_UNDER_XLA / cluster.replicas if cluster.accelerated else _ON_CPUS)
    scaling = activations * max(0.1, 1 - trained / max(1, step.peak))  # the gradients do not grow with the samples
    stepping = ranks * (activations + trained * bool(step.peak))

    # Rank 0 draws while the steps go on. A score stops them, so its activations take the place of theirs.
    network, features = _FEATURES.get(s.features.partition("-")[0], _OTHER_FEATURES) if s.eval_every else (0, 0)
    copies = (ranks if s.eval_every else has_chief) * weights * (1 + needs_measuring(model))
    drawing = copies + has_chief * scaling / samples / 4 + ranks * network
    pixels = min(MOST_SAMPLE_PIXELS, 64 * math.prod(model.data_spec.shape[:2])) * model.data_spec.shape[2]
    arrays = has_chief * 16 * pixels + ranks * 4 * s.eval_count * bool(features) * (3 * features + 1536)

    graphs = _GRAPH_OF_A_TENSOR * max(0, len(state.variables(Kind.TRAINED)) - _USUAL_TENSORS)
    computing = {"state": held, "steps": stepping, "samples and scores": drawing}
    host = {
        "processes": _LIBRARIES + ranks * (_PROCESS + graphs + _CUDA * devices.on_gpu()),
        "batches": ranks * memory.batch_bytes(model, cluster),
        **(dict.fromkeys(computing, 0.0) if on_device else computing),
        # Only a CPU rank can compare its state with the others' without a copy. An upload reads the whole file.
        "checkpoint": saved * ((ranks if on_device else has_chief) + has_chief * bool(s.backup)),
    }
    host["samples and scores"] += arrays
    found = [Estimate("the host", host, 0 if on_device else ranks * scaling, hardware.memory(), 2 / 3)]
    if devices.on_gpu():
        parts = {name: size / ranks for name, size in computing.items()}
        found.append(Estimate("a GPU", parts, scaling, devices.gpu_memory(), 0.85, doubtful=activations / 2))
    return found


def _bytes(variables: Iterable[Any]) -> int:
    return sum(math.prod(variable.shape) * tf.as_dtype(variable.dtype).size for variable in variables)
