"""What a model's pictures look like beside the real ones, for a score and for the report."""

import contextlib
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from gan_dist.data.dataset import Dataset
from gan_dist.errors import UsageError
from gan_dist.metrics.neighbours import nearest
from gan_dist.metrics.scorer import Images
from gan_dist.output import pictures
from gan_dist.output.folder import RunFolder
from gan_dist.output.logs import read_metrics
from gan_dist.output.report import RunView
from gan_dist.settings.files import read_config
from gan_dist.training.model import Model, seeded_labels

_SHOWN, _NEIGHBOURS, _MOST_SEARCHED = 8, 4, 50_000


def generated_and_real(
    model: Model, datasets: Sequence[Dataset], count: int, seed: int, direction: str = "a2b"
) -> tuple[Images, Images]:
    """Up to `count` of each. A translator's pictures are one domain's, translated; the real ones are the other's."""
    s = model.settings
    sets = [Images.of(dataset, count, s.image_size, s.channels) for dataset in datasets]
    if not model.latent_size:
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


def describe(folder: RunFolder, model: Model | None, datasets: Sequence[Dataset], absence: str = "") -> RunView:
    """Without a model or data, `absence` says why there are no neighbours."""
    settings = {}
    with contextlib.suppress(UsageError):
        settings = read_config(folder.config)
    view = RunView(
        str(folder.path), settings, read_metrics(folder.metrics), pictures.thinned(folder.samples(), 24), None, absence
    )
    if model and datasets:
        fake = generated_and_real(model, datasets, _SHOWN, seed=0)[0]
        real = Images.of(datasets[-1], _MOST_SEARCHED, model.settings.image_size, model.settings.channels)
        queries = fake.read(range(fake.count))
        found = [
            [real.read(range(index, index + 1))[0] for index in row] for row in nearest(queries, real, _NEIGHBOURS)
        ]
        view.neighbours = pictures.grid([queries, *np.swapaxes(np.array(found), 0, 1)])
        view.caption = (
            f"Top row: generated. Below each: its nearest among {real.count:,} training images, by pixel distance. "
            "Near copies mean that the generator has memorised."
        )
    return view
