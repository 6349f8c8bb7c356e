"""The schemes that synchronise workers. No code outside this package depends on which one is in use."""

from gan_dist.distributed.sync.averaging import SynchronousAveraging
from gan_dist.distributed.sync.pair_averaging import PairAveraging
from gan_dist.distributed.sync.scheme import SyncScheme
from gan_dist.distributed.sync.sgd import SynchronousSGD

SCHEMES: dict[str, type[SyncScheme]] = {s.name: s for s in (SynchronousSGD, SynchronousAveraging, PairAveraging)}
