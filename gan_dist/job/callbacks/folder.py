"""Lock the run folder, and write the run's settings and the user's model code into it."""

import shutil
from pathlib import Path

from gan_dist.errors import UsageError
from gan_dist.files import replacing
from gan_dist.job.callbacks.base import LoopCallback
from gan_dist.job.prepare import Job
from gan_dist.job.resolve import code_copies
from gan_dist.protocol import registry
from gan_dist.settings.layers import storable


class OpenFolder(LoopCallback):
    def __init__(self, job: Job) -> None:
        self._job, folder, model = job, job.folder, job.settings.model
        copies = code_copies(Path(model), folder) if registry.is_file(model) else {}
        self._copies = {copy: original for copy, original in copies.items() if not (job.resumed and copy.exists())}
        """The user's code files to copy, so that the run can be loaded anywhere. A resume never replaces a copy."""
        for copy, original in self._copies.items():
            if copy.exists() and copy.read_bytes() != original.read_bytes() and not folder.config.exists():
                raise UsageError(f"Training would overwrite {copy} with a copy of the model. Use a new --out.")

    def on_start(self) -> None:
        folder, resumed = self._job.folder, self._job.resumed
        folder.lock()
        if self._job.restoration:
            self._job.restoration.move_in()
        folder.rewind(resumed.step if resumed else None)
        folder.write_config(storable(self._job.settings))
        for copy, original in self._copies.items():
            if not (resumed and copy.exists()):
                with replacing(copy) as scratch:
                    shutil.copyfile(original, scratch)
