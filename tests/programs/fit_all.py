"""Train each of the runs in a JSON list. One with `refused` must fail, and prints why."""

import json
import sys

import gan_dist
import gan_dist.nn  # before the internals below, as a public name imports TensorFlow without its noise
from gan_dist.distributed.cluster import join
from gan_dist.distributed.cluster.base import Cluster
from gan_dist.distributed.cluster.strategy import StrategyCluster
from gan_dist.errors import Failure
from gan_dist.runtime.launcher import detect
from gan_dist.step import division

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
