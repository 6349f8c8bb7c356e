"""fit_on_two_hosts.py FOLDER RUNS: `fit` each, with a cache for every two ranks. Each notes the shards it lists."""

import json
import os
import sys
from pathlib import Path

import gan_dist
from gan_dist.data.storage.shard import Shard

folder, rank, members = Path(sys.argv[1]), int(os.environ["OMPI_COMM_WORLD_RANK"]), Shard.members


def noted(self, *arguments):
    with (folder / f"listed-{rank}").open("a") as file:
        print(self.label, file=file)
    return members(self, *arguments)


Shard.members = noted
os.environ["GAN_DIST_CACHE"] = str(folder / f"cache-{rank // 2}")
for settings in json.loads(sys.argv[2]):
    gan_dist.fit(**settings)
