"""A model's generated images and the real ones to compare them with, for scores and for the report."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from gan_dist import console
from gan_dist.data import domains
from gan_dist.data.dataset import Dataset
from gan_dist.metrics.scorer import Images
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
    model: Model, datasets: Sequence[Dataset], count: int, seed: int, direction: str = "a2b", most_real: int = 0
) -> tuple[Images, Images]:
    """Up to `count` of each kind, or `most_real` real ones. A translator's real images are of its target domain."""
    sides = list(zip(datasets, model.data_spec.domains, strict=True))
    if "generate" not in model.abilities:
        (inputs, given), (targets, made) = sides if direction == "a2b" else sides[::-1]
        chosen = inputs.spread(count)

        def translated(rows: range) -> np.ndarray:
            images = tf.constant(inputs.floats(chosen[rows.start : rows.stop], given.shape))
            return made.coding.to_picture(made.coding.of_floats(model.translate(images, direction)))

        origin = {"translated": inputs.summary.fingerprint, "direction": direction}
        return Images(len(chosen), translated, origin), Images.of(targets, most_real or count, made.shape)
    coding = model.data_spec.domains[-1].coding

    def generated(rows: range) -> np.ndarray:
        seeds = [seed + row for row in rows]
        labels = seeded_labels(model, seeds)
        if model.conditional and datasets[0].labels is not None and len(datasets[0].summary.classes) == model.classes:
            labels = tf.constant(
                datasets[0].labels[np.array(rows) * len(datasets[0]) // count]
            )  # each class as frequent as in the data
        return coding.to_picture(coding.of_floats(model.generate(model.seeded_latents(seeds), labels)))

    return Images(count, generated, {"seed": seed}), Images.of(datasets[0], most_real or count, sides[0][1].shape)
