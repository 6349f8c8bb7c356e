"""Carry out the plan's uploads and deletions, and keep the store's index true."""

import contextlib
import dataclasses
import functools
import secrets
from collections.abc import Iterable

from gan_dist import console, remote
from gan_dist.errors import UsageError
from gan_dist.files import write_text
from gan_dist.remote.store import Denied, Overtaken
from gan_dist.run_storage.backup import index
from gan_dist.run_storage.backup.index import Index
from gan_dist.run_storage.backup.plan import Plan, Side, decide
from gan_dist.run_storage.backup.scratch import Scratch
from gan_dist.run_storage.backup.sides import FolderSide, StoreSide
from gan_dist.run_storage.logs import lines_before
from gan_dist.run_storage.ranking import best_among


class Displaced(UsageError):
    """The backup holds another run, or another job has taken it over, so this job must not write to it."""


class Mirror:
    def __init__(self, url: str, local: FolderSide, scratch: Scratch) -> None:
        self.url, self._local, self._scratch = url, local, scratch
        self._there, self._writer = StoreSide(url, scratch.path, retries=False), secrets.token_hex(8)
        self._has_claimed, self._may_delete = False, True
        self._earlier_lines: dict[str, bytes] = {}
        self.step: int | None = None
        """The step of the newest checkpoint that is known to be in the backup."""

    def check_place(self) -> None:
        self._there.store.check_place(self.url)

    def claim(self) -> None:
        """Write the index, which shows that the store can be written, and keeps other runs out. It is quick."""
        run = self._local.folder.run_id.read_text(errors="replace")
        self.check_place()
        found = self._there.read_index()
        is_ahead = found and max(found.steps, default=-1) > max(self._local.folder.checkpoints(), default=-1)
        if found and found.run != run and not (found.steps or index.is_same_command(found.run, run)):
            raise Displaced(f"{self.url} has just been taken by another run. Give a new --backup.")
        if is_ahead or (found and found.run != run):  # only a plan can tell whose turn it is
            self._there.store.write(self.url, index.PROBE, b"")
            self._delete([index.PROBE])
        else:
            self._write(dataclasses.replace(found or Index(self._there.run_id() or run, ""), writer=self._writer))

    def update(self) -> None:
        """Send the newest checkpoint first, as time may be short."""
        local, store, plan = self._look()
        self._delete(self._there.litter)
        while True:
            logs = [name for name in plan.send if index.step_of(name) is None]
            for _ in remote.in_flight(functools.partial(self._send, store), logs, True):
                pass
            if steps := index.steps_among(plan.send):
                self._send_checkpoint(local, max(steps))
            local, store, plan = self._look()
            if self._delete(plan.delete):
                local, store, plan = self._look()
            if not index.steps_among(plan.send):
                return

    def _look(self) -> tuple[Side, Side, Plan]:
        """Plan, and make the index say what the store now holds."""
        local = self._local.survey()
        store = self._there.survey(local)
        plan, found = decide(local, store), self._there.index
        if plan.conflict:
            raise Displaced(f"it {plan.conflict}")
        self._check_writer(found)
        if plan.later is not None:
            raise UsageError(f"it has step {plan.later}, which {self._local.folder.path} lacks")
        if plan.run != local.run:
            write_text(self._local.folder.run_id, plan.run)
        kept = {step: copy for step, copy in plan.stored.items() if index.name_of(step) not in plan.delete}
        for step in set(found.steps if found else ()) - store.sound.keys() - store.others:
            remedy = " It is uploaded again." if index.name_of(step) in plan.send else ""
            console.warn_once(f"{self.url}/{index.name_of(step)} is damaged or gone.{remedy}")
        wanted = Index(
            plan.run,
            self._writer,
            {**store.files, **{index.name_of(step): copy.digest for step, copy in kept.items()}},
            sorted(plan.delete),
            best_among({step: copy.record for step, copy in kept.items()}),
            sorted(list(each) for each in plan.diverged),
        )
        if wanted != found:
            self._write(wanted)
        self.step = max(kept, default=None)
        return local, store, plan

    def _check_writer(self, found: Index | None) -> None:
        if self._has_claimed and found and found.writer != self._writer:
            raise Displaced("another job has taken it over")

    def _write(self, content: Index) -> None:
        if self._has_claimed:  # verifying may have taken long
            self._check_writer(self._there.read_index())
        index.write(self._there.store, self.url, content)
        self._has_claimed = True

    def _send(self, store: Side, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            content = (self._local.folder.path / name).read_bytes()
            if name.endswith(".jsonl") and name not in self._earlier_lines and content:
                # A log that was lost while the store was down has begun again, and must not cut the stored one short.
                stored = self._there.store.read_whole(f"{self.url}/{name}") if name in store.files else b""
                self._earlier_lines[name] = lines_before(stored, content)
            if content or name not in store.files:
                self._there.send(name, self._earlier_lines.get(name, b"") + content)

    def _send_checkpoint(self, local: Side, step: int) -> None:
        name, copy = index.name_of(step), local.sound[step]
        if self._local.still_has(name, copy):
            self._check_writer(self._there.read_index())
            try:
                with contextlib.suppress(FileNotFoundError):  # it has just been pruned
                    self._there.send_checkpoint(name, self._local.folder.path / name, copy)
            except Overtaken:
                self._check_writer(self._there.read_index())
                raise

    def _delete(self, names: Iterable[str]) -> bool:
        if not (self._may_delete and (urls := [f"{self.url}/{name}" for name in names])):
            return False
        try:
            for _ in remote.in_flight(self._there.store.remove, urls, True):
                pass
        except Denied:
            self._may_delete = False
            console.say(f"{self.url} allows no deleting, so pruned checkpoints stay there.")
        return True
