"""What each rank reads for itself has to be the same on all."""

from collections import defaultdict
from collections.abc import Sequence

from gan_dist.cluster.base import Cluster
from gan_dist.data.dataset import Dataset, fingerprint
from gan_dist.errors import UsageError


def check_same(cluster: Cluster, own: str, what: str, remedy: str) -> None:
    views = defaultdict(list)
    for rank, view in enumerate(cluster.gather(own)):
        views[view].append(str(rank))
    if len(views) > 1:
        seen = "; ".join(f"rank {', '.join(ranks)}: {view}" for view, ranks in views.items())
        raise UsageError(f"The ranks see different {what} ({seen}). {remedy}").agreed()


def check_same_data(cluster: Cluster, datasets: Sequence[Dataset]) -> None:
    own = f"{' and '.join(str(len(dataset)) for dataset in datasets)} images, fingerprint {fingerprint(datasets)}"
    check_same(cluster, own, "data", "Give every host the same files and Pillow.")
