"""Find the pairs whose sides have different proportions, or the wrong sizes for patches."""

from collections.abc import Sequence

import numpy as np

from gan_dist.data.dataset import Dataset, Decoded, listing
from gan_dist.data.sources.base import Source
from gan_dist.errors import UsageError

_STREAMED_PROBES, _SAME_PROPORTIONS = 64, 0.02


def note_unlike_proportions(source: Source, datasets: Sequence[Dataset]) -> None:
    """Note the pairs whose sides differ in aspect ratio, as their crops do not line up. A stream is only sampled."""
    summary, (a, b) = datasets[0].summary, (dataset.shape for dataset in datasets)
    if source.settings.crop in ("stretch", "patch") or a[0] * b[1] != a[1] * b[0]:
        return
    indices = datasets[0].spread(_STREAMED_PROBES if summary.is_streamed else len(datasets[0]))
    subsets = (dataset.forgiving().subset(indices) for dataset in datasets)
    ours, theirs = (decoded.proportions[places] for decoded, places in subsets)
    slack = max(_SAME_PROPORTIONS, 1 / min(*a, *b))
    if len(odd := np.flatnonzero(np.abs(np.log(ours / theirs)) > slack)):
        places = np.delete(np.arange(len(source)), summary.dropped)[indices]
        lines = [f"{source.name(places[at])}: {ours[at]:.2f} and {theirs[at]:.2f} times as wide as high" for at in odd]
        summary.misaligned = (
            f"In {len(odd)} of {len(indices)} {'sampled ' if summary.is_streamed else ''}pairs, the sides have "
            "different proportions, so their crops do not line up. If both show the whole scene, pass --crop stretch."
            + listing(lines)
        )


def check_sizes(source: Source, datasets: Sequence[Decoded]) -> None:
    """For --crop patch, on cached pairs. A stream checks each pair as it reads it."""
    shapes, sizes = np.array([x.wholes.shapes for x in datasets if x.wholes]), [x.shape for x in datasets]
    used = np.delete(np.arange(len(source)), datasets[0].summary.dropped)
    if lines := [f"{source.name(used[at])}: {problem}" for at, problem in misfits(shapes, sizes).items()]:
        raise UsageError(f"{len(lines)} pairs do not line up. Crop or resize them to match:{listing(lines)}")
    if count := (shapes[0] * sizes[1] != shapes[1] * sizes[0]).any(axis=1).sum():
        datasets[0].summary.add_remark(
            f"{count} pairs have spare pixels, which are dropped at the right and the bottom. "
            "That lines them up if the smaller side was made from such a crop."
        )


def misfits(shapes: np.ndarray, sizes: Sequence[tuple[int, int]]) -> dict[int, str]:
    """What is wrong with each pair whose `shapes`, [2, pairs, 2], are not in the ratio of the two `sizes`.

    The larger side may have spare pixels that make no whole one of the smaller.
    """
    (a, b), (ours, theirs) = shapes, np.array(sizes) // np.gcd(sizes[0], sizes[1])
    ratio = f"{theirs[0] / ours[0]:g} times as large as" if ours[0] != theirs[0] else "of the same size as"
    return {
        at: f"it is {a[at, 1]}x{a[at, 0]} and {b[at, 1]}x{b[at, 0]}, and a target must be {ratio} its input"
        for at in np.flatnonzero((a // ours != b // theirs).any(axis=1)).tolist()
    }
