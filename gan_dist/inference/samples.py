"""A model's pictures beside the real ones, for a score and for the report."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from gan_dist import console
from gan_dist.data import domains
from gan_dist.data.dataset import Dataset
from gan_dist.metrics.scorer import Images
from gan_dist.output import pictures
from gan_dist.protocol.model import Model, seeded_labels
from gan_dist.settings.training import Settings


def scored_pairs(model: Model, settings: Settings, count: int) -> list[Dataset]:
    datasets, is_held_out = domains.held_out_pairs(model.data_spec, settings, count, keep=not settings.dry_run)
    if not is_held_out:
        console.warn(
            "The data has no test or val split, so all of its pairs are scored, even if it was trained on them."
        )
    return datasets


def generated_and_real(
    model: Model, datasets: Sequence[Dataset], count: int, seed: int, direction: str = "a2b"
) -> tuple[Images, Images]:
    """Up to `count` of each. A translator's pictures are one domain's, translated; the real ones are the other's."""
    sets = [Images.of(dataset, count, d.shape) for dataset, d in zip(datasets, model.data_spec.domains, strict=True)]
    if "generate" not in model.abilities:
        source, target = sets if direction == "a2b" else sets[::-1]

        def translated(rows: range) -> np.ndarray:
            return pictures.to_pixels(model.translate(tf.constant(pictures.from_pixels(source.read(rows))), direction))

        return Images(
            source.count, translated, {"translated": source.origin["fingerprint"], "direction": direction}
        ), target

    def generated(rows: range) -> np.ndarray:
        seeds = [seed + row for row in rows]
        labels = seeded_labels(model, seeds)
        if model.conditional and datasets[0].labels is not None and len(datasets[0].summary.classes) == model.classes:
            labels = tf.constant(
                datasets[0].labels[np.array(rows) * len(datasets[0]) // count]
            )  # as frequent as in the data
        return pictures.to_pixels(model.generate(model.seeded_latents(seeds), labels))

    return Images(count, generated, {"seed": seed}), sets[0]
