"""Train each of the runs in a JSON list. One with `refused` must fail, and prints why."""

import json
import sys

from gan_dist.runtime.quiet import import_tensorflow

import_tensorflow(lean=True)

import gan_dist  # noqa: E402
from gan_dist.cluster import join  # noqa: E402
from gan_dist.cluster.base import Cluster  # noqa: E402
from gan_dist.cluster.strategy import StrategyCluster  # noqa: E402
from gan_dist.errors import Failure  # noqa: E402
from gan_dist.job import inputs  # noqa: E402
from gan_dist.runtime.launcher import detect  # noqa: E402
from gan_dist.step import division  # noqa: E402

inputs.check_memory = lambda *arguments: None  # as in conftest.py
for settings in json.loads(sys.argv[1]):
    settings = {k: v.replace("{rank}", str(detect().rank)) if isinstance(v, str) else v for k, v in settings.items()}
    if settings.pop("xla", False):  # for this run and the rest
        Cluster.accelerated = StrategyCluster.accelerated = True
    if settings.pop("overlap", False):  # likewise, and in buckets of a tiny model's size
        join.current().overlaps = True
        division._LEAST_BUCKET = 64
    if settings.pop("refused", False):
        try:
            gan_dist.fit(**settings)
        except Failure as failure:
            print(f"rank {detect().rank} status {failure.status}: {failure}", flush=True)
    else:
        gan_dist.fit(**settings)
