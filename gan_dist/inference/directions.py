"""GANSpace (Härkönen, Hertzmann, Lehtinen and Paris, 2020): a latent space's principal directions, and edits."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import ImageDraw, ImageOps

from gan_dist.cache import Cache
from gan_dist.data.images.decode import to_array, to_image, with_channels
from gan_dist.distributed.cluster.base import Cluster
from gan_dist.distributed.cluster.sharing import share_out
from gan_dist.errors import UsageError
from gan_dist.inference.trained import Latent, Trained
from gan_dist.output.pictures import grid
from gan_dist.runtime.chunked import MOST_PICTURES

_STYLE_DRAWS = 10_000
_PICTURES_A_DIMENSION, _LEAST_PICTURES = 8, 512
_ROUND = 2.0
"""If the largest variance is below this multiple of the mean variance, PCA finds no meaningful directions."""
_FURTHEST = 100
_MARGIN, _LARGEST_CELL = 24, 256


def parse_edits(texts: Sequence[str]) -> dict[int, float]:
    edits: dict[int, float] = {}
    for text in texts:
        if not (match := re.fullmatch(r"([0-9]{1,9}):([-+]?([0-9]+\.?[0-9]*|\.[0-9]+))", text)):
            raise UsageError(f"--edit cannot be {text!r}. Give a direction and how far to go, as in 3:+2.0.")
        edits[int(match[1])] = edits.get(int(match[1]), 0.0) + float(match[2])
    return edits


def directions_of(run: Trained) -> np.ndarray:
    """The principal directions [count, length], in w if the model has styles. Each is one standard deviation long."""
    run.require("generate")
    cache = Cache.of(("directions", str(run.checkpoint.path.absolute())), run.checkpoint.checksum)
    return cache.values("directions", lambda: {"rows": _find(run)})["rows"]


def _find(run: Trained) -> np.ndarray:
    drawn = run.typical(_STYLE_DRAWS)
    vectors = _within_classes(drawn.vectors, drawn.labels)
    variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(vectors.T)))
    if run.style_shape and variances[-1] > _ROUND * variances.mean():
        rows = (axes * np.sqrt(variances.clip(0))).T[::-1]
    else:  # the latents are isotropic, so find the directions that change the images most
        count = max(_LEAST_PICTURES, _PICTURES_A_DIMENSION * vectors.shape[1])
        thumbnails = _within_classes(_thumbnails(run, drawn.vectors[:count], drawn.labels), drawn.labels[:count])
        slopes = np.linalg.lstsq(vectors[:count], thumbnails)[0]
        rows = np.linalg.svd(slopes, full_matrices=False)[0].T * np.sqrt(variances.mean())
    signs = np.sign(np.take_along_axis(rows, np.abs(rows).argmax(axis=1)[:, None], axis=1))
    return (rows * signs).astype(np.float32)


def _within_classes(rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Subtract from each row the mean of its class, so that a direction does not lead to another class."""
    sums = np.zeros((labels.max() + 1, rows.shape[1]))
    np.add.at(sums, labels, rows)
    return rows - sums[labels] / np.bincount(labels)[labels, None]


def _thumbnails(run: Trained, vectors: np.ndarray, labels: np.ndarray) -> np.ndarray:
    def block(rows: range) -> np.ndarray:
        return run.thumbnails(vectors[rows.start : rows.stop], labels[rows.start : rows.stop])

    return np.concatenate(share_out(Cluster(), "finding directions", len(vectors), MOST_PICTURES, block))


def edited(run: Trained, latents: Sequence[Latent], edits: Mapping[Any, float]) -> list[Latent]:
    """Move latents along principal directions. They must have been through `Trained.settle`."""
    if not edits:
        return list(latents)
    rows = directions_of(run)
    for number, distance in edits.items():
        if not isinstance(number, int | np.integer) or not 0 <= number < len(rows):
            raise UsageError(f"There is no direction {number!r}. This run has 0 to {len(rows) - 1}.")
        if not abs(distance) <= _FURTHEST:
            raise UsageError(f"An edit goes at most {_FURTHEST} standard deviations, not {distance}.")
    move = sum(np.float32(distance) * rows[number] for number, distance in edits.items())
    return [latent._replace(vector=latent.vector + move) for latent in latents]


def sheet(run: Trained, latent: Latent, count: int, distances: Sequence[float]) -> np.ndarray:
    """A grid with a row for each of the first `count` directions, its number at the left and the distances on top."""

    def cell(levels: np.ndarray) -> np.ndarray:
        image = to_image(run.shown(levels))
        image.thumbnail((_LARGEST_CELL, _LARGEST_CELL))
        return to_array(image)

    count = min(count, len(directions_of(run)))
    moved = (edited(run, [latent], {number: distance})[0] for number in range(count) for distance in distances)
    cells = grid(np.split(np.array(list(map(cell, run.draw_all(moved)))), count))
    page = ImageOps.expand(to_image(with_channels(cells, 3)), (_MARGIN, _MARGIN, 0, 0), "white")
    pen, (height, width) = ImageDraw.Draw(page), cells.shape[:2]
    for number in range(count):
        pen.text((_MARGIN / 2, _MARGIN + (number + 0.5) * height / count), str(number), "black", anchor="mm")
    for column, distance in enumerate(distances):
        place = (_MARGIN + (column + 0.5) * width / len(distances), _MARGIN / 2)
        pen.text(place, f"{distance:+.3g}" if distance else "0", "black", anchor="mm")
    return to_array(page)
