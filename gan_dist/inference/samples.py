"""A model's generated images and the real ones to compare them with, for scores and for the report."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gan_dist import console
from gan_dist.data import domains
from gan_dist.data.dataset import Dataset
from gan_dist.inference.compiled import CompiledModel
from gan_dist.metrics.lpips import Lpips
from gan_dist.metrics.scorer import Images
from gan_dist.protocol.model import Model, seeded_labels
from gan_dist.settings.training import Settings


def scored_pairs(model: Model, settings: Settings, count: int, kinds: Sequence[str]) -> list[Dataset]:
    datasets, is_held_out = domains.held_out_pairs(
        model, model.data_spec, settings, count, kinds, keep=not settings.dry_run
    )
    if not is_held_out:
        warn_of_training_pairs(kinds)
    return datasets


def has_targets(model: Model) -> bool:
    """Whether each image that it makes is scored against one real image."""
    return model.paired or "encode" in model.abilities


def lpips_for(model: Model, source: str) -> Lpips | None:
    return Lpips(source) if "encode" in model.abilities and source != "none" else None


def warn_of_training_pairs(kinds: Sequence[str]) -> None:
    console.warn(
        f"The data has no {' or '.join(kinds)} split, so the images that are trained on are scored. "
        "--test-data names others."
    )


def generated_and_real(
    compiled: CompiledModel,
    datasets: Sequence[Dataset],
    count: int,
    seed: int,
    direction: str = "a2b",
    most_real: int = 0,
) -> tuple[Images, Images]:
    """Up to `count` of each kind, or `most_real` real ones. A translator's real images are of its target domain."""
    model = compiled.model
    sides = list(zip(datasets, model.data_spec.domains, strict=True))
    if "generate" not in model.abilities:
        (inputs, given), (targets, made) = (sides[0], sides[-1]) if direction == "a2b" else (sides[-1], sides[0])
        chosen = inputs.spread(count)

        def translated(rows: range) -> np.ndarray:
            images = inputs.floats(chosen[rows.start : rows.stop], given.shape)
            return made.coding.to_picture(made.coding.of_floats(compiled.convert(images, direction)))

        origin: dict[str, Any] = {"translated": inputs.summary.fingerprint, "direction": direction}
        return Images(len(chosen), translated, origin, compiled.pixels), Images.of(
            targets, most_real or count, made.shape
        )
    reals = Images.of(datasets[0], most_real or count, sides[0][1].shape)
    return drawn(compiled, count, seed, datasets[0]), reals


def drawn(compiled: CompiledModel, count: int, seed: int, like: Dataset | None) -> Images:
    """Generated images, in which each class is as frequent as in `like`."""
    model = compiled.model
    coding = model.data_spec.domains[-1].coding

    def generated(rows: range) -> np.ndarray:
        seeds = range(seed + rows.start, seed + rows.stop)
        labels = seeded_labels(model, seeds)
        if model.conditional and like and like.labels is not None and len(like.summary.classes) == model.classes:
            labels = like.labels[np.array(rows) * len(like) // count]
        return coding.to_picture(coding.of_floats(compiled.generate_with_noise(seeds, labels)))

    origin = {"seed": seed} | ({"noise": "drawn"} if compiled.has_noise else {})
    return Images(count, generated, origin, compiled.pixels)
