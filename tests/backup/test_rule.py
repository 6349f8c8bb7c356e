"""The rule of backups, checked after each move of a state machine. GAN_DIST_FUZZ=2000 runs it for longer.

Jobs are played by hand, with the real folder, restoration and mirror, and checkpoints of two numbers: one that is
unique to the weights, and one that names the run. The checks know nothing of lineages or plans.
"""

import contextlib
import hashlib
import itertools
import json
import os
import random
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from safetensors import SafetensorError
from safetensors.numpy import load_file

from gan_dist import files, remote
from gan_dist.errors import Failure, UsageError
from gan_dist.remote import local
from gan_dist.remote.store import Denied, Down
from gan_dist.run_storage import checkpoint, lineage
from gan_dist.run_storage.backup.fetching import open_backup
from gan_dist.run_storage.backup.mirror import Mirror
from gan_dist.run_storage.backup.restoring import Restoration
from gan_dist.run_storage.checkpoint import Record
from gan_dist.run_storage.folder import RunFolder

HOSTS, SIDES, EITHER = "aab", ["a", "b", "store", "store"], (False, True)
BREAKS = [None] * 60 + list(itertools.product(["kill", "cut"], range(15)))
MOVES = {
    "start": (5, HOSTS, [100] * 9 + [200], [False] + [True] * 6, BREAKS),
    "train": (10, HOSTS, [1, 2, 2, 2], [None] * 10 + list(range(10)), (False, True, True)),
    "upload": (4, HOSTS, BREAKS),
    "kill": (0.5, HOSTS),
    "diverge": (0.5, HOSTS, BREAKS),
    "spoil_a_checkpoint": (3, SIDES, range(4), ["byte", "cut", "empty", "delete"]),
    "lose_a_file": (1, SIDES, ["backup.json", ".backup", "metrics.jsonl", ".pruned"], EITHER),
    "replace_a_disk": (1.5, "ab", EITHER),
    "cut_off": (2, (False, False, True)),
}
"""Each with its weight, and the choices for its arguments."""


class Killed(BaseException):
    pass


class Sound(NamedTuple):
    digest: str
    weights: int
    run: int
    record: Record


class Job(NamedTuple):
    folder: RunFolder
    mirror: Mirror | None
    resumed: Record | None
    run: int
    name: str
    length: int
    saved: list[int]


class Backups:
    def __init__(self):
        self.root = Path(tempfile.mkdtemp())
        self.mount, self.url = self.root / "mount", f"file://{self.root}/mount/store"
        self.mount.mkdir()
        self.jobs, self.numbers, self.pruned, self.diverged = {}, itertools.count(), set(), set()
        self.may_delete = True

    def close(self):
        for host in list(self.jobs):
            self.kill(host)
        shutil.rmtree(self.root)

    def place(self, side):
        above = self.mount if self.mount.exists() else self.root / "away"
        return above / "store" if side == "store" else self.root / side

    def sound(self, side):
        found = {}
        for step, path in RunFolder(self.place(side)).checkpoints().items():
            with contextlib.suppress(checkpoint.Damaged):
                one = checkpoint.load(path)
                digest = hashlib.sha256(path.read_bytes()).hexdigest()
                found[step] = Sound(digest, *map(int, one.tensors["numbers"]), one.record)
        return found

    def weights(self, side):
        """Also of the files that have a wrong byte, which the run does not know when it prunes them."""
        found = set()
        for path in RunFolder(self.place(side)).checkpoints().values():
            with contextlib.suppress(SafetensorError):
                found.add(int(load_file(path)["numbers"][0]))
        return found

    def usable(self, side):
        return {step: one for step, one in self.sound(side).items() if one.weights not in self.diverged}

    @contextlib.contextmanager
    def under_the_rule(self, host, interruption=None):
        before, logs = {side: self.sound(side) for side in ("a", "b", "store")}, self.stored_names()
        with pytest.MonkeyPatch.context() as patch:
            self.interrupt(patch, *interruption or (None, -1))
            try:
                yield
            except Killed:
                self.kill(host)
        assert logs <= self.stored_names()
        for side, was in before.items():
            now = self.sound(side)
            for step, one in was.items():
                if one.weights in self.diverged:
                    continue
                if step in now:
                    assert now[step].weights == one.weights and (now[step].record.score or not one.record.score)
                else:
                    assert one.weights in self.pruned and max(now) > step, (side, step)

    def stored_names(self):
        return {name for name in ("metrics.jsonl", "config.toml") if (self.place("store") / name).exists()}

    def interrupt(self, patch, how, after):
        count = itertools.count()

        def wrap(owner, name):
            real = getattr(owner, name)

            def call(*arguments):
                if next(count) == after:
                    if how == "kill":
                        raise Killed
                    self.cut_off(True)
                if name == "remove" and not self.may_delete:
                    raise Denied("no deleting")
                return real(*arguments)

            patch.setattr(owner, name, call)

        for name in ("write", "upload", "remove", "download", "walk"):
            wrap(local.LocalStore, name)
        wrap(shutil, "move")

    def begin(self, may_delete, keep, first):
        self.may_delete, self.keep = may_delete, keep
        self.start("a", 100, True, None)
        for score in range(first):
            self.train("a", 2, score, True)

    def start(self, host, length, with_backup, interruption):
        self.kill(host)
        folder, own, stored = RunFolder(self.place(host)), self.usable(host), self.usable("store")
        ids = {
            (self.place(side) / ".backup").exists() and (self.place(side) / ".backup").read_bytes()
            for side in (host, "store")
        }
        with self.under_the_rule(host, interruption), contextlib.ExitStack() as stack:
            stack.callback(folder.unlock)
            try:
                restoration = Restoration(self.url, folder) if with_backup else None
                found = restoration.to_resume() if restoration else folder.inspect()
                if restoration:
                    restoration.name_run("the same command")
            except Down:
                assert not (own or self.mount.exists())
                return
            except UsageError as refusal:
                assert self.may_refuse(str(refusal), host, own, stored if with_backup else {}, ids), refusal
                return
            reachable = own | (stored if with_backup and self.mount.exists() else {})
            assert (found.record.step if found else -1) >= max(reachable, default=-1)
            if restoration:
                restoration.move_in()
            folder.lock()
            folder.rewind(found and found.record.step)
            folder.write_config({"steps": length})
            assert not found or self.sound(host)[found.record.step].weights == found.tensors["numbers"][0]
            mirror = restoration and Mirror(self.url, restoration.folder_side, restoration.scratch)
            if mirror:
                with contextlib.suppress(Down):
                    mirror.claim()
            run = int(found.tensors["numbers"][1]) if found else next(self.numbers)
            saved = [found.record.step] if found else []
            self.jobs[host] = Job(
                folder, mirror, found and found.record, run, f"job{next(self.numbers)}", length, saved
            )
            stack.pop_all()

    def may_refuse(self, message, host, own, stored, ids):
        if "went on differently" in message:
            lengths = {one.record.settings["steps"] for side in (host, "store") for one in self.sound(side).values()}
            return len(lengths) > 1
        if "another run" in message:
            same = {one.digest for one in own.values()} & {one.digest for one in stored.values()}
            return not same and (len(ids) > 1 or False in ids or "backup.json" in os.listdir(self.place("store")))
        if "no backup" in message:  # nothing is left there that tells whose the logs are
            return not RunFolder(self.place("store")).checkpoints() and not (self.place("store") / ".backup").exists()
        return not (own or (stored and self.mount.exists()))

    def train(self, host, steps, score, uploads):
        if not (job := self.jobs.get(host)):
            return
        step = max(job.saved, default=0) + steps
        tensors = {"numbers": np.array([next(self.numbers), job.run])}
        fields = dict(lineage=lineage.continued(job.resumed, job.name, step), seconds=float(step))
        with self.under_the_rule(host):
            job.folder.save(Record(step, {"steps": job.length}, **fields), tensors)
        if score is not None:
            self.upload(host, None) if uploads and score % 2 else None
            scored = Record(step, {"steps": job.length}, score={"fd": score, "protocol": {}}, **fields)
            job.folder.save(scored, tensors)
        job.saved.append(step)
        with job.folder.metrics.open("a") as log:
            print(json.dumps({"step": step, "images": 0, "seconds": 0}), file=log)
        before = self.weights(host)
        job.folder.prune(self.keep, before=step)
        self.pruned |= before - self.weights(host)
        if uploads:
            self.upload(host, None)

    def upload(self, host, interruption):
        if not ((job := self.jobs.get(host)) and job.mirror):
            return
        with self.under_the_rule(host, interruption), contextlib.suppress(Failure):
            job.mirror.update()
            if not self.mount.exists():
                return
            stored, listed = self.sound("store"), json.loads((self.place("store") / "backup.json").read_text())
            steps = {int(name[17:25]) for name in listed["files"] if name.startswith("checkpoints/")}
            assert self.sound(host).keys() <= steps <= stored.keys() and listed["best"] in (None, *steps)
            assert not steps or open_backup(self.url, "last").record.step == max(steps)

    def kill(self, host):
        if job := self.jobs.pop(host, None):
            job.folder.unlock()

    def diverge(self, host, interruption):
        if (job := self.jobs.get(host)) and len(job.saved) > 1:
            job.folder.mark_sound(job.saved[-2])
            before = self.weights(host)
            job.folder.retreat(job.resumed and job.resumed.step)
            self.diverged |= before - self.weights(host)
            self.upload(host, interruption)
            self.kill(host)

    def spoil_a_checkpoint(self, side, which, how):
        if paths := list(RunFolder(self.place(side)).checkpoints().values())[::-1]:
            data = (path := paths[which % len(paths)]).read_bytes()
            path.unlink()  # with a new inode and time, however coarse the clock
            if how != "delete":
                path.write_bytes({"byte": data[:-1] + b"\xff", "cut": data[:-3], "empty": b""}[how])

    def lose_a_file(self, side, name, empty):
        if (path := self.place(side) / name).exists():
            path.write_bytes(b"") if empty else path.unlink()

    def replace_a_disk(self, target_host, as_copy):
        self.kill(target_host)
        shutil.rmtree(self.place(target_host), ignore_errors=True)
        if as_copy and (other := self.place("ab".replace(target_host, ""))).exists():
            shutil.copytree(other, self.place(target_host))

    def cut_off(self, is_down):
        away = self.root / "away"
        if self.mount.exists() == is_down:
            self.mount.rename(away) if is_down else away.rename(self.mount)


@pytest.mark.slow
def test_no_sequence_of_mishaps_breaks_the_rule(monkeypatch, own_cache):
    monkeypatch.setattr(remote, "in_flight", lambda function, items, is_remote: map(function, items))
    for module in (files, local):
        monkeypatch.setattr(module, "sync", lambda path: None)
    with remote.patience(1e-9):
        for seed in range(int(os.environ.get("GAN_DIST_FUZZ", 40))):
            draw = random.Random(seed)
            with contextlib.closing(Backups()) as machine:
                print("seed", seed, start := (draw.random() < 0.7, draw.randint(1, 3), draw.randint(0, 3)))
                machine.begin(*start)
                for name in draw.choices(list(MOVES), [weight for weight, *_ in MOVES.values()], k=50):
                    print(name, arguments := [draw.choice(options) for options in MOVES[name][1:]])
                    getattr(machine, name)(*arguments)
