"""Find the pairs whose sides have different proportions."""

from collections.abc import Sequence

import numpy as np

from gan_dist.data.dataset import Dataset, listing
from gan_dist.data.sources.base import Source

_STREAMED_PROBES, _SAME_PROPORTIONS = 64, 0.02


def note_unlike_proportions(source: Source, datasets: Sequence[Dataset]) -> None:
    """Note the pairs whose sides differ in aspect ratio, as their crops do not line up. A stream is only sampled."""
    summary, (a, b) = datasets[0].summary, (dataset.shape for dataset in datasets)
    if source.settings.crop == "stretch" or a[0] * b[1] != a[1] * b[0]:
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
