"""Tell a failed run, such as one with mode collapse, from one that has only trained too briefly."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gan_dist.data.dataset import Dataset
from gan_dist.inference.compiled import CompiledModel
from gan_dist.protocol import registry
from gan_dist.protocol.adversarial import AdversarialModel, loss_of
from gan_dist.protocol.model import Model, seeded_labels, takes_pictures
from gan_dist.settings.training import AugmentSettings

_PIXELS = 2**17
_LEAST_VARIETY = 0.15
"""G has collapsed if the `_variety` of its samples is below this fraction of that of the real images."""
_WON_BELOW, _WON_FOR = 0.02, 200
"""D has won if its mean loss over `_WON_FOR` steps is below `_WON_BELOW`. Nonnegative losses are >= 0.5 at chance."""
_FLAT_FOR = 200
"""A new network that maps images to images may give little but its biases for this many steps."""


def diagnose(compiled: CompiledModel, datasets: Sequence[Dataset], log: Sequence[Mapping[str, Any]]) -> list[str]:
    """The problems that the EMA model's samples and the metrics log show, each with advice."""
    model = compiled.model
    rate = "--lr-g" if isinstance(model, AdversarialModel) else "learning rate"
    found = []
    if (pair := _samples(compiled, datasets)) is not None:
        fake, real = pair
        is_young = "generate" not in model.abilities and (not log or log[-1]["step"] < _FLAT_FOR)
        if not np.isfinite(fake).all():
            found.append(f"The samples are not finite. Start again with a lower {rate}, or --precision float32.")
        elif _variety(fake) < _LEAST_VARIETY * _variety(real) and not is_young:
            found.append(
                "The samples are nearly all the same: the generator has collapsed. If that lasts, go back to an "
                f"earlier checkpoint, or start again with a lower {rate} or a larger --batch-size."
            )
        elif 1 - _saturation(fake) < 0.2 * (1 - _saturation(real)) and _saturation(real) < 0.8:
            found.append(f"The samples are saturated: nearly every value is 0 or 255. Start again with a lower {rate}.")
    if (loss := _recent_d_loss(model, log)) is not None and loss < _WON_BELOW:
        remedy = "--augment color,translation,cutout" if isinstance(model.settings, AugmentSettings) else "--flip"
        remedy += ", a lower --lr-d" if isinstance(model, AdversarialModel) else ""
        found.append(f"The discriminator has won outright: its loss is {loss:.2g}. Try {remedy} or more images.")
    return found


def _samples(compiled: CompiledModel, datasets: Sequence[Dataset]) -> tuple[np.ndarray, np.ndarray] | None:
    """Generated and real images, in [-1, 1]."""
    model, spec = compiled.model, compiled.model.data_spec
    count = int(np.clip(_PIXELS // (spec.shape[0] * spec.shape[1]), 4, 32))
    datasets = [dataset.forgiving() for dataset in datasets]
    reals = [d.floats(d.spread(count), own.shape) for d, own in zip(datasets, spec.domains, strict=True)]
    if "generate" in model.abilities:
        fake = compiled.generate(model.seeded_latents(range(count)), seeded_labels(model, range(count)))
    elif takes_pictures(model) and len(reals[0]) > 1:
        fake = compiled.convert(reals[0])
    else:
        return None
    return np.asarray(fake, np.float32), reals[-1]


def _variety(images: np.ndarray) -> float:
    """The deviation between images over that of all values. So an untrained G's faint noise scores as photos do."""
    images = images.clip(-1, 1)
    return float(np.sqrt(images.var(axis=0).mean() / (images.var() + 1e-12)))


def _saturation(images: np.ndarray) -> float:
    return float((np.abs(images) > 0.99).mean())


def _recent_d_loss(model: Model, log: Sequence[Mapping[str, Any]]) -> float | None:
    """D's recent mean loss. None if the run is too short, or the loss is not known to have its minimum at zero."""
    if isinstance(model, AdversarialModel):
        has_floor = loss_of(type(model), model.settings).nonnegative
    else:
        has_floor = registry.family(type(model)) is not None
    lines = [line for line in log if "loss/d" in line]
    if not (has_floor and lines and lines[-1]["step"] >= _WON_FOR):
        return None
    return statistics.fmean(line["loss/d"] for line in lines if line["step"] > lines[-1]["step"] - _WON_FOR)
