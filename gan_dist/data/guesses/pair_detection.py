"""Whether images that could be read as pairs really show the same scene on both sides."""

import contextlib

import numpy as np
from PIL import Image

from gan_dist.data.guesses.sides import Middle, middle_among
from gan_dist.data.images.decode import LeftOut, Unreadable
from gan_dist.data.sources.base import Source, spread
from gan_dist.data.sources.pairs import Side

_PROBES, _SIDE = 32, 32
_SURE = 4.0
"""By how many standard errors the two sides of a pair must be more alike than unpaired images."""


def are_pairs(a: Side, b: Side) -> bool:
    """Names may match by chance, as 1.jpg does in any two folders, and a wide image may be a panorama."""
    middle = middle_among(a.whole) if a.is_half else Middle.UNCLEAR
    return middle is Middle.SEAM or (middle is Middle.UNCLEAR and _are_akin(a, b))


def _are_akin(a: Source, b: Source) -> bool:
    """Whether the two sides of a pair have their edges in the same places, which holds whatever their colours mean."""
    pairs, indices = [], spread(len(a), _PROBES)
    for source in (a, b):
        source.expect(indices)
    for index in map(int, indices):
        with contextlib.suppress(Unreadable, LeftOut):
            pairs.append([_edges(source, index) for source in (a, b)])
    if len(pairs) < 3:
        return False
    edges = np.array(pairs) - np.mean(pairs, axis=0)
    edges /= np.linalg.norm(edges, axis=2, keepdims=True) + 1e-12
    likeness = edges[:, 0] @ edges[:, 1].T
    strangers = likeness[~np.eye(len(pairs), dtype=bool)]
    return bool(likeness.diagonal().mean() - strangers.mean() > _SURE * strangers.std() / np.sqrt(len(pairs)))


def _edges(source: Source, index: int) -> np.ndarray:
    bands = np.moveaxis(source.values(index).in_colours().colours.astype(np.float32), 2, 0)
    small = np.array([Image.fromarray(band).resize((_SIDE, _SIDE), Image.Resampling.BOX) for band in bands])
    strength = np.sqrt(np.abs(np.gradient(small, axis=(1, 2))).sum(axis=(0, 1))).ravel()
    return (strength - strength.mean()) / (strength.std() + 1e-12)
