"""unshare --net python vanishing_pods.py FOLDER KILLS: run launch/mpijob.yaml on pods that keep being taken away.

Each round has new pods, so empty disks, and another number of workers. The end must have the bits of an unbroken run.
"""

import contextlib
import itertools
import json
import os
import random
import re
import sys
import time
from pathlib import Path

import s3
import yaml
from containers import png, write_shards
from helpers import ROOT, TINY, differing, finish, flags, noise, tensors, wait_until
from pods import GATEWAY, Operator

folder, kills, dice = Path(sys.argv[1]), int(sys.argv[2]), random.Random(0)
SETTINGS = {name: value for name, value in TINY.items() if name != "max_images"} | dict(bitwise=True, steps=10**6)
LAYOUTS = [(2, 1, 2), (2, 2, 3), (1, 1, 1), (1, 2, 2)]  # pods, slots and workers
ENDS = ["SIGTERM to the first worker", "SIGKILL in an upload", "SIGTERM to the launcher", "SIGKILL"]
ENDS += ["SIGTERM to the last worker", "SIGKILL in an upload"]


def manifest(pods, slots, workers, **more):
    """With this machine's counts and a tiny model. The commands, the places and the environment stay."""
    job = yaml.safe_load((ROOT / "launch/mpijob.yaml").read_text())
    roles = job["spec"]["mpiReplicaSpecs"]
    job["spec"]["slotsPerWorker"], roles["Worker"]["replicas"] = slots, pods
    (container,) = roles["Launcher"]["template"]["spec"]["containers"]
    words, counts = container["args"], flags(slots=slots, min_workers=workers, max_workers=workers, poll_seconds=2)
    own = [word for word in words[words.index("--") :] if not word.startswith(("--model", "--preset"))]
    container["args"] = [*words[: words.index("--")], *counts, *own, *flags(**SETTINGS, checkpoint_every=50, **more)]
    return job, dict(word.split("=", 1) for word in own[1:])


def index():
    with contextlib.suppress(FileNotFoundError):
        return json.loads(remote.store_of(backup).read_whole(f"{backup}/backup.json"))
    return {"files": {}, "loose": []}


def newest(names=None):
    names = names or (name for name, _ in remote.store_of(backup).walk(backup, "checkpoints/"))
    return max((int(m[1]) for name in names if (m := re.match(r"checkpoints/step-(\d+)", name))), default=0)


def is_uploading():
    """A checkpoint has arrived, and the index does not list it yet."""
    return newest() > newest(index()["files"])


@contextlib.contextmanager
def applied(*layout, **more):
    began, (launcher, workers) = newest(), operator.apply(manifest(*layout, **more)[0], secrets)
    try:
        yield launcher, workers
        text = launcher.log.read_text()
        assert f"{layout[2]} on {layout[0]} host" in text and (not began or f"resuming at {began}" in text), text
        assert s3.SECRET not in text
    finally:
        for pod in (launcher, *workers):
            pod.kill()


operator = Operator(folder)
with s3.Minio(folder / "minio") as server, s3.Delay(server.port, 0.02, GATEWAY) as link:
    os.environ |= server.env
    from gan_dist import remote
    from gan_dist.run_storage.backup.fetching import open_backup

    given = manifest(*LAYOUTS[0])[1]
    backup = given["--backup"]
    data = write_shards(folder / "data", list(map(png, noise(0, 48, 16, 16, 3))), [0] * 48, "tar")
    server.upload(data, given["--data"].removeprefix("s3://"))
    inside = {"AWS_ENDPOINT_URL": f"http://{GATEWAY}:{link.port}", "NO_PROXY": GATEWAY, "TF_NUM_INTRAOP_THREADS": 1}
    secrets = {"object-storage": server.env | inside}
    for _, layout, end in zip(range(kills), itertools.cycle(LAYOUTS), itertools.cycle(ENDS)):
        began = newest()
        with applied(*layout) as (launcher, workers):
            wait_until(lambda: newest() > began, 240, launcher.log)  # noqa: B023
            time.sleep(dice.uniform(0, 2))
            if end == "SIGKILL in an upload":
                wait_until(is_uploading, 60, launcher.log)
            elif end.startswith("SIGTERM"):
                {"launcher": launcher, "first": workers[0], "last": workers[-1]}[end.split()[3]].terminate()
                saved = re.search(r"Stopped by a signal at step (\d+)", launcher.log.read_text())
                assert saved and int(saved[1]) == newest(), launcher.log.read_text()
        time.sleep(0.5)  # for requests that the link still holds
        print(f"{layout[2]} workers on {layout[0]} pods, from step {began}: {end}, with step {newest()}", flush=True)
    last = newest() + 30
    with applied(*LAYOUTS[kills % len(LAYOUTS)], stop_at=last) as (launcher, _):
        assert launcher.wait(240) == 0, launcher.log.read_text()
    words = flags(**SETTINGS, data=data, stop_at=last, sample_every=0, out=folder / "unbroken")
    finish([sys.executable, "-m", "gan_dist.train", *words], folder)
    assert not differing(open_backup(backup, "last").tensors, tensors(folder / "unbroken"))
    there = {name for name, _ in remote.store_of(backup).walk(backup)}
    assert there == {*index()["files"], "backup.json"} and sum("safetensors" in name for name in there) == 3
    print(f"Step {last} has the bits of an unbroken run.")
