"""Upload the run to --backup whenever it has a new checkpoint, and at its end."""

from gan_dist.errors import Failure
from gan_dist.job.callbacks.base import LoopCallback
from gan_dist.job.prepare import Job
from gan_dist.run_storage.backup.mirror import Mirror
from gan_dist.run_storage.backup.restoring import Restoration
from gan_dist.run_storage.backup.uploading import Uploader


class Backup(LoopCallback):
    def __init__(self, job: Job, restoration: Restoration) -> None:
        self._job, self._restoration = job, restoration
        self._mirror = Mirror(restoration.url, restoration.folder_side, restoration.scratch)
        self._uploader: Uploader | None = None

    def on_start(self) -> None:
        self._restoration.move_in()
        self._uploader = Uploader(self._mirror)

    def nudge(self) -> None:
        """Any thread may call this, once a checkpoint or its samples are written."""
        if self._uploader:
            self._uploader.nudge()

    def finish(self) -> None:
        """Upload what is left. Call this after everything else has been written."""
        if self._uploader and (problem := self._uploader.finish(self._job.settings.timeout or None)):
            step, job = self._mirror.step, self._job
            state = "is behind" if step is None else f"is behind, with step {step}"
            raise Failure(
                f"The backup at {job.settings.backup} {state}: {problem.rstrip('.')}. "
                f"The run is saved in {job.folder.path}, and the same command uploads it from there."
            )
