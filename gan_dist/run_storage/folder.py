"""A run folder: the paths of its files, its lock, and choosing among its checkpoints."""

import contextlib
import itertools
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from gan_dist import console
from gan_dist.errors import Failure, UsageError
from gan_dist.files import check_writable, locked, remove_scratch, write_text, writing
from gan_dist.run_storage import checkpoint
from gan_dist.run_storage.checkpoint import Checkpoint, Damaged, Record
from gan_dist.run_storage.lineage import Identity, identity
from gan_dist.run_storage.ranking import beats, best_among, best_of_each_protocol
from gan_dist.settings.files import format_config, is_run_config

_DIVERGED = ".diverged"


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.toml"
        self.metrics = self.path / "metrics.jsonl"
        self.scores = self.path / "scores.jsonl"
        self.model_file = self.path / "model.py"
        self.modules = self.path / "modules"
        self.animation = self.path / "progress.gif"
        self.report = self.path / "report.html"
        self.tracking = self.path / "tracking"
        self.run_id = self.path / ".backup"
        self._lock, self._sound = self.path / ".lock", self.path / ".sound"
        self._pruned, self._healthy = self.path / ".pruned", self.path / ".healthy"
        self._has_lost_lock = False
        self._held: contextlib.ExitStack | None = None

    @classmethod
    def around(cls, checkpoint: Path) -> "RunFolder":
        return cls(checkpoint.absolute().parent.parent)

    def checkpoint_path(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step:08d}.safetensors"

    def sample_path(self, step: int) -> Path:
        return self.path / "samples" / f"step-{step:08d}.png"

    def checkpoints(self) -> dict[int, Path]:
        return _by_step(self.path / "checkpoints", "safetensors")

    def samples(self) -> dict[int, Path]:
        return _by_step(self.path / "samples", "png")

    def newest(self) -> Checkpoint | None:
        """The intact checkpoint of the highest step, whatever its file name. Warns of newer, damaged ones."""
        records, paths = self._records(), self.checkpoints()
        steps = {named: records[named].step if named in records else named for named in paths}
        problems = []
        for named in sorted(paths, key=lambda named: (steps[named], steps[named] == named), reverse=True):
            try:
                found = checkpoint.load(paths[named])
            except Damaged as damage:
                problems.append(str(damage))
                continue
            for problem in problems:
                console.warn(f"{problem} Using step {found.record.step}, the newest whole checkpoint.")
            return found
        if paths:
            raise Damaged(f"No checkpoint of {self.path} is whole. {problems[0]} Restore one, or use a new --out.")
        return None

    def best(self) -> int | None:
        return best_among(self._own_records())

    def would_be_best(self, score: Mapping[str, Any], metric: str) -> bool:
        return beats(score, metric, self._own_records())

    def _records(self) -> dict[int, Record]:
        """The metadata of each readable checkpoint, by the step in its file name."""
        records = {}
        for step, path in self.checkpoints().items():
            with contextlib.suppress(UsageError):
                records[step] = checkpoint.peek(path)
        return records

    def _own_records(self) -> dict[int, Record]:
        """Like `_records`, without the files that a user has copied or renamed."""
        return {
            step: r for step, r in self._records().items() if r.step == step and self.checkpoint_path(step).exists()
        }

    def claim(self, lock: bool) -> None:
        """Refuse a folder that cannot be written, or that is in use."""
        check_writable(self.path, str(self.path))
        if lock and self._lock.is_file():
            self.lock()

    def inspect(self) -> Checkpoint | None:
        """The checkpoint to resume, if any. Refuses a folder that has files that are not this run's."""
        found = self.newest()
        if found is None:
            # A job that died before its first checkpoint leaves its lock and settings, but no report or animation.
            was_begun = self._lock.is_file() and is_run_config(self.config)
            early = [] if was_begun else [self.config, self.metrics, self.path / "samples"]
            late = (
                [] if was_begun and any(self.path.glob(f"checkpoints/*{_DIVERGED}")) else [self.animation, self.report]
            )
            if taken := [path for path in (*early, *late) if path.exists()]:
                raise UsageError(
                    f"{self.path} has no checkpoint to resume, and training would overwrite "
                    f"{taken[0]}. Use a new --out."
                )
        return found

    def lock(self) -> None:
        if self._held is None:
            stack = contextlib.ExitStack()
            with writing(self.path):
                self.path.mkdir(parents=True, exist_ok=True)
                if not stack.enter_context(locked(self._lock, wait=False, on_lost=self._lose_lock)):
                    stack.close()
                    raise UsageError(f"Another job is training in {self.path}. Wait for it, or use a new --out.")
            self._held = stack

    def _lose_lock(self) -> None:
        self._has_lost_lock = True

    def _check_lock(self) -> None:
        if self._has_lost_lock:
            raise Failure(f"This job stalled until its lease on {self.path} ran out. Run the same command again.")

    def unlock(self) -> None:
        if self._held:
            self._held.close()
        self._held = None

    def rewind(self, step: int | None) -> None:
        """Rewind the folder to `step`, or with None to the start. Damaged or misnamed checkpoints are set aside."""
        last = -1 if step is None else step
        with writing(self.path):
            for named, path in self.checkpoints().items():
                self._examine(named, path, last)
            for later, path in self.samples().items():
                if later > last:
                    path.unlink()
            for folder in (self.path, self.path / "checkpoints", self.path / "samples", *self.modules.glob("**")):
                remove_scratch(folder)
            if (sound := self.sound_step()) is not None and sound > last:
                self._sound.unlink()

    def _examine(self, named: int, path: Path, last: int) -> None:
        try:
            step = checkpoint.verify(path).step
        except Damaged as damage:
            set_aside(path, "damaged", str(damage))
            return
        except UsageError as problem:
            console.warn(f"{problem} It is left as it is.")
            return
        if step > last:
            raise UsageError(f"Another job has just trained in {self.path}. Run the command again.")
        if step != named:
            if step == last and not self.checkpoint_path(step).exists():  # the checkpoint to resume from
                shutil.copyfile(path, self.checkpoint_path(step))
            set_aside(path, "copy", f"{path} holds step {step}.")

    def write_config(self, settings: Mapping[str, Any]) -> None:
        write_text(self.config, format_config(settings))

    def save(self, record: Record, tensors: dict[str, np.ndarray]) -> None:
        self._check_lock()
        checkpoint.save(self.checkpoint_path(record.step), record, tensors)

    def sound_step(self) -> int | None:
        """The step of the newest checkpoint after which training is known to have gone on without diverging."""
        with contextlib.suppress(OSError, ValueError):
            return int(self._sound.read_text())
        return None

    def mark_sound(self, step: int) -> None:
        write_text(self._sound, str(step))

    def healthy(self) -> dict[int, bool]:
        """The checkpoints that stay because the samples then failed their check, and whether they still fail it."""
        return {int(step): bool(failing) for step, *failing in _lines_with_a_step(self._healthy)}

    def set_healthy(self, steps: Mapping[int, bool]) -> None:
        write_text(self._healthy, "".join(f"{step}{' failing' * failing}\n" for step, failing in steps.items()))

    def surplus(self, keep: int) -> list[int]:
        """The steps of all but the newest `keep` checkpoints, the best of each protocol, and the healthy ones."""
        records = self._own_records()
        return sorted(set(list(records)[:-keep]) - best_of_each_protocol(records) - self.healthy().keys())

    def prune(self, keep: int, before: int) -> None:
        self._check_lock()
        for step in self.surplus(keep):
            if step < before:
                with writing(self._pruned):
                    if self.run_id.exists():  # a backup deletes only what is noted here, and not what is just missing
                        with self._pruned.open("a") as file:
                            print(*identity(checkpoint.peek(self.checkpoint_path(step))), file=file)
                    self.checkpoint_path(step).unlink()

    def pruned(self) -> set[Identity]:
        return {Identity(int(step), "".join(job)) for step, *job in _lines_with_a_step(self._pruned)}

    def diverged(self) -> set[Identity]:
        """Of the checkpoints that `retreat` has set aside."""
        found = set()
        for path in self.path.glob(f"checkpoints/*{_DIVERGED}"):
            with contextlib.suppress(UsageError):
                found.add(identity(checkpoint.peek(path)))
        return found

    def retreat(self, began: int | None) -> tuple[int | None, list[int]]:
        """After a divergence, set aside checkpoints that may be affected. Returns the step to resume, and their steps.

        `began` is the step that this job resumed from. Its checkpoint is kept, good or not, if there is no other to
        resume.
        """
        steps, sound = list(self._own_records()), self.sound_step()
        older = [step for step in steps if (step <= sound if sound is not None else step < (began or 0))]
        left = max(older, default=began if began in steps else None)
        doubtful = [step for step in steps if left is None or step > left]
        with writing(self.path):
            for path in map(self.checkpoint_path, doubtful):
                path.replace(path.with_suffix(_DIVERGED))
        return left, doubtful


def _lines_with_a_step(path: Path) -> list[list[str]]:
    lines = path.read_text(errors="replace").splitlines() if path.exists() else []
    return [words for words in map(str.split, lines) if words and words[0].isdecimal()]


def set_aside(path: Path, suffix: str, reason: str) -> None:
    options = (path.with_suffix(f".{suffix}{number or ''}") for number in itertools.count())
    kept = path.rename(next(option for option in options if not option.exists()))
    console.warn(f"{reason} It is set aside as {kept.name}.")


def open_checkpoint(run: str | Path, which: str | int = "last") -> Checkpoint:
    """`run` is a run folder or one checkpoint file. `which` is last, best or a step."""
    folder = RunFolder(run)
    if folder.path.is_file():
        return checkpoint.load(folder.path)
    paths = folder.checkpoints()
    if not paths:
        problem = "has no checkpoints" if folder.path.exists() else "does not exist"
        raise UsageError(f"{run} {problem}. Give the folder that `train --out` wrote, such as runs/dcgan.")
    if which == "last":
        found = folder.newest()
        assert found
        return found
    step = folder.best() if which == "best" else int(which) if str(which).isdecimal() else None
    if step is None and which == "best":
        raise UsageError(f"{run} has no scored checkpoint. Train with --eval-every, or use --checkpoint last.")
    if step is None or step not in paths:
        raise UsageError(f"{run} has no checkpoint {which!r}. Choose from: best, last, {', '.join(map(str, paths))}.")
    return checkpoint.load(paths[step])


def _by_step(folder: Path, suffix: str) -> dict[int, Path]:
    matches = ((re.fullmatch(rf"step-(\d+)\.{suffix}", path.name), path) for path in folder.glob("step-*"))
    found = [(int(match[1]), len(match[1]) == 8, path) for match, path in matches if match]
    return {step: path for step, _, path in sorted(found)}  # our 8-digit name wins over a copy's for the same step
