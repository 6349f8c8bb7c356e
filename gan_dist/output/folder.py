"""A run folder: where things are, who may write, and which checkpoint is meant."""

import contextlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from gan_dist import console
from gan_dist.errors import UsageError
from gan_dist.files import PARTIAL, check_writable, locked, write_text, writing
from gan_dist.output import checkpoint
from gan_dist.output.checkpoint import Checkpoint, Damaged, Record
from gan_dist.settings.files import format_config


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.toml"
        self.metrics = self.path / "metrics.jsonl"
        self.model_file = self.path / "model.py"
        self.modules = self.path / "modules"
        self.animation = self.path / "progress.gif"
        self.report = self.path / "report.html"
        self._lock = self.path / ".lock"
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
        """The newest whole checkpoint, with a warning for each damaged one after it."""
        paths = self.checkpoints()
        problems = []
        for path in reversed(paths.values()):
            try:
                found = checkpoint.load(path)
            except Damaged as damage:
                problems.append(str(damage))
                continue
            for problem in problems:
                console.warn(f"{problem} Using step {found.record.step}, the newest whole checkpoint.")
            return found
        if paths:
            raise UsageError(f"No checkpoint of {self.path} is whole. {problems[0]} Restore one, or use a new --out.")
        return None

    def best(self) -> int | None:
        """The step with the lowest Fréchet distance, among those scored as the last one was."""
        scores = {}
        for step, path in self.checkpoints().items():
            with contextlib.suppress(Damaged):
                if score := checkpoint.peek(path).score:
                    scores[step] = score
        protocol = scores[max(scores)]["protocol"] if scores else None
        return min(
            (step for step in scores if scores[step]["protocol"] == protocol),
            key=lambda step: scores[step]["fd"],
            default=None,
        )

    def inspect(self, lock: bool) -> Checkpoint | None:
        """What there is to resume. Refuses a folder that is in use, or whose files are somebody else's."""
        check_writable(self.path, str(self.path))
        if lock and self._lock.exists():
            self.lock()
        found = self.newest()
        if found is None:
            # A job that died before its first checkpoint leaves the lock, and none of the files that follow a save.
            early = [] if self._lock.exists() else [self.config, self.metrics, self.path / "samples"]
            if taken := [path for path in (*early, self.animation, self.report) if path.exists()]:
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
                if not stack.enter_context(locked(self._lock, wait=False)):
                    stack.close()
                    raise UsageError(f"Another job is training in {self.path}. Wait for it, or use a new --out.")
            self._held = stack

    def unlock(self) -> None:
        if self._held:
            self._held.close()
        self._held = None

    def rewind(self, step: int | None) -> None:
        """Clear away what a job that died left after its last whole checkpoint. None is no checkpoint."""
        last = -1 if step is None else step
        with writing(self.path):
            for later, path in self.checkpoints().items():
                if later > last:
                    with contextlib.suppress(Damaged):
                        checkpoint.load(path)
                        raise UsageError(f"Another job has just trained in {self.path}. Run the command again.")
                    path.rename(path.with_suffix(".damaged"))
            stale = [path for later, path in self.samples().items() if later > last]
            for path in (*stale, *self.path.glob(f".*{PARTIAL}"), *self.path.glob(f"*/.*{PARTIAL}")):
                path.unlink()

    def write_config(self, settings: Mapping[str, Any]) -> None:
        write_text(self.config, format_config(settings))

    def save(self, record: Record, tensors: dict[str, np.ndarray], keep: int) -> None:
        checkpoint.save(self.checkpoint_path(record.step), record, tensors)
        best = self.best()
        for step, path in list(self.checkpoints().items())[:-keep]:
            if step != best:
                path.unlink()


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
    return dict(sorted((int(match[1]), path) for match, path in matches if match))
