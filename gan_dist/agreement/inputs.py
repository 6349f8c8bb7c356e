"""Check that the inputs which each rank reads for itself are the same on all ranks."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence

from gan_dist.cluster.base import Cluster
from gan_dist.data.dataset import Dataset, fingerprint, outline
from gan_dist.errors import UsageError


def check_same(cluster: Cluster, own: str, what: str, remedy: str) -> None:
    views = defaultdict(list)
    for rank, view in enumerate(cluster.gather(own)):
        views[view].append(str(rank))
    if len(views) > 1:
        seen = "; ".join(f"rank {', '.join(ranks)}: {view}" for view, ranks in views.items())
        raise UsageError(f"The ranks see different {what} ({seen}). {remedy}").agreed()


def check_same_data(cluster: Cluster, datasets: Sequence[Dataset]) -> None:
    is_streamed = any(cluster.gather(any(dataset.summary.is_streamed for dataset in datasets)))
    mark = hashlib.sha256(outline(datasets).encode()).hexdigest()[:16] if is_streamed else fingerprint(datasets)
    own = f"{' and '.join(str(len(dataset)) for dataset in datasets)} images, fingerprint {mark}"
    check_same(cluster, own, "data", "Give every host the same files and Pillow.")
