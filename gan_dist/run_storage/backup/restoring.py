"""Before a job begins: find the newest sound checkpoint on either side, and fetch what the run folder lacks."""

import contextlib
import dataclasses
import shutil

from gan_dist import console
from gan_dist.errors import UsageError
from gan_dist.files import replacing, write_text
from gan_dist.remote.store import Down
from gan_dist.run_storage import checkpoint
from gan_dist.run_storage.backup import index
from gan_dist.run_storage.backup.plan import Plan, Side, decide
from gan_dist.run_storage.backup.scratch import Scratch
from gan_dist.run_storage.backup.sides import FolderSide, StoreSide
from gan_dist.run_storage.checkpoint import Checkpoint, Damaged
from gan_dist.run_storage.folder import RunFolder, set_aside


class Restoration:
    """The fetched files wait in the cache until the job has passed its checks."""

    def __init__(self, url: str, folder: RunFolder) -> None:
        """Refuses a URL that holds anything but the backup of this folder's run."""
        self.url, self.folder_side, self._folder = url, FolderSide(folder), folder
        self.scratch = Scratch()
        self._local, self._store, side = self.folder_side.survey(), Side(), StoreSide(url, self.scratch.path, True)
        try:
            self._store = side.survey(self._local, to_restore=True)
            self._decide()
            side.download(name for name in self._plan.fetch if index.step_of(name) is None)
        except Down:
            if not self._local.sound:  # going on might repeat training that the backup has
                raise
            console.warn(f"The backup at {url} is down. The run goes on from its folder, and the backup will catch up.")
            self._store = Side()
            self._decide()
        self.is_fetched = self._plan.later is not None
        """Whether the checkpoint to resume comes from the store."""
        if self.is_fetched:
            console.say(f"Fetched step {self._plan.later} from {url}")
        elif (self._store.damaged or self._store.others) and not (self._local.sound or self._local.others):
            raise UsageError(f"No checkpoint of {url} is whole, and {folder.path} has none. Give a new --backup.")
        has_code = folder.model_file.exists() or not (self.scratch.path / folder.model_file.name).exists()
        self.code = folder if has_code else RunFolder(self.scratch.path)
        """Holds the copy of a user's model."""

    def to_resume(self) -> Checkpoint | None:
        """The newest sound checkpoint of either side. Refuses a folder with files that are not this run's."""
        if self._plan.later is None:
            return self._folder.inspect()
        if not (self._local.has_checkpoints or self._local.run == self._store.run):
            self._folder.inspect()
        if self._local.others:  # a user may have renamed a later one
            with contextlib.suppress(Damaged):
                if (own := self._folder.newest()) and own.record.step > self._plan.later:
                    return own
        return checkpoint.load(self.scratch.path / index.name_of(self._plan.later))

    def name_run(self, command: str) -> None:
        """Give a folder that has no ID one for this command, and refuse a store that another command has begun."""
        run = self._local.run or index.new_run_id(command)
        self._local = dataclasses.replace(self._local, run=run)
        self._decide()

    def move_in(self) -> None:
        """The checkpoint to resume comes last, so that a folder left by a kill is behind, and is restored again."""
        folder, fetched = self._folder, self.scratch.path
        folder.lock()
        write_text(folder.run_id, self._plan.run)
        for name in sorted(self._plan.fetch - {index.RUN_ID}, key=_order):
            if (step := index.step_of(name)) in self._local.damaged:
                set_aside(folder.path / name, "damaged", f"{folder.path / name} is damaged, so its backup is used.")
            if (fetched / name).exists():
                with replacing(folder.path / name, durable=step is not None) as scratch:
                    (shutil.copy if index.is_code(name) else shutil.move)(fetched / name, scratch)  # code is in use
        shutil.rmtree(fetched / "checkpoints", ignore_errors=True)

    def _decide(self) -> None:
        self._plan: Plan = decide(self._local, self._store)
        if conflict := self._plan.conflict:
            other_way = ", or a new --out to go on from the backup" if self._store.sound else ""
            raise UsageError(f"{self.url} {conflict}. Give a new --backup to go on in {self._folder.path}{other_way}.")


def _order(name: str) -> tuple[int, bool]:
    """`model.py` comes after its modules, since it stands for them."""
    return -1 if (step := index.step_of(name)) is None else step, name == "model.py"
