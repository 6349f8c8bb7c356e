"""Where each tensor of an official state dict goes in our networks. One table serves reading and writing."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

Tensors = dict[str, np.ndarray]


class Unfit(ValueError):
    """An intact file that we cannot use. The message continues a sentence that starts with the file's name."""


@dataclass(frozen=True)
class Weights:
    """The contents of a published weights file, converted to our names and layout."""

    settings: dict[str, Any]
    """The model's name, and the settings that determine its architecture."""
    tensors: Tensors
    """The weights, under their names in a checkpoint."""
    classes: int = 0
    directions: list[str] = field(default_factory=list)
    """For a CycleGAN: the directions whose generators were found, that of the opened file first."""


def averaged_and_live(prefixes: Sequence[str]) -> tuple[str, str]:
    """Where a file has its generator's EMA, and the generator that was trained. If it has only one, that is both."""
    averaged = [prefix for prefix in prefixes if re.search("(?<![a-z])(ema|gs|avg)(?![a-z])", prefix.lower())]
    live = [prefix for prefix in prefixes if prefix not in averaged]
    if len(several := max(averaged, live, key=len)) > 1:
        raise Unfit(f"holds several generators: {', '.join(x[:-1] for x in several):.120}. Save one of them by itself.")
    return (averaged or live)[0], (live or averaged)[0]


class Form(NamedTuple):
    """How to convert one tensor from the official layout to ours, and back."""

    to_ours: Callable[[np.ndarray], np.ndarray]
    to_theirs: Callable[[np.ndarray], np.ndarray]


def permuted(*axes: int) -> Form:
    return Form(lambda x: x.transpose(axes), lambda x: x.transpose(np.argsort(axes)))


SAME = Form(lambda x: x, lambda x: x)
KERNEL = permuted(2, 3, 1, 0)


class Slot(NamedTuple):
    theirs: str
    ours: str
    """Our name for the tensor, relative to its network."""
    shape: tuple[int, ...]
    """The tensor's shape in the official state dict."""
    form: Form = SAME


def conv(theirs: str, inputs: int, outputs: int, ours: str = "", size: int = 3, form: Form = KERNEL) -> list[Slot]:
    """The slots of a convolution with a bias."""
    return [
        Slot(f"{theirs}.weight", f"{ours or theirs}/kernel", (outputs, inputs, size, size), form),
        Slot(f"{theirs}.bias", f"{ours or theirs}/bias", (outputs,)),
    ]


def take(state: Mapping[str, np.ndarray], slots: Iterable[Slot], prefix: str) -> Tensors:
    """Convert a state dict. Every tensor must match its slot's shape, so a small file cannot ask for a huge network."""
    left, taken = dict(state), {}
    for slot in slots:
        if slot.theirs not in left:
            raise Unfit(f"is of an architecture that we lack: it has no {slot.theirs}.")
        value = left.pop(slot.theirs)
        if value.shape != slot.shape or not value.size:
            raise Unfit(f"is of an architecture that we lack: its {slot.theirs} is {value.shape}, not {slot.shape}.")
        with np.errstate(all="ignore"):
            value = value.astype(np.float32, copy=False) if value.dtype.kind not in "iub" else value
        if not np.isfinite(value).all():
            raise Unfit(f"has values in {slot.theirs} that are not finite. Take an earlier snapshot.")
        taken[f"{prefix}/{slot.ours}"] = slot.form.to_ours(value)
    if left:
        raise Unfit(f"is of an architecture that we lack: it has a tensor {str(next(iter(left)))[:80]}.")
    return taken


def give(tensors: Mapping[str, np.ndarray], slots: Iterable[Slot], prefix: str) -> Tensors:
    """The inverse of `take`."""
    state = {slot.theirs: np.asarray(slot.form.to_theirs(tensors[f"{prefix}/{slot.ours}"])) for slot in slots}
    return {name: x.astype(np.float32) if x.dtype.kind == "f" else x for name, x in state.items()}
