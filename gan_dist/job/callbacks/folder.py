"""Lock the run folder, and write the run's settings and the user's model code into it."""

import shutil
from collections.abc import Callable
from pathlib import Path

from gan_dist.errors import UsageError
from gan_dist.files import replacing
from gan_dist.job.callbacks.base import LoopCallback
from gan_dist.job.prepare import Job
from gan_dist.job.resolve import code_copies
from gan_dist.protocol import registry, trust
from gan_dist.settings.layers import storable


class OpenFolder(LoopCallback):
    def __init__(self, job: Job, on_opened: Callable[[], None]) -> None:
        self._job, self._on_opened, folder, model = job, on_opened, job.folder, job.settings.model
        is_fetched = job.restoration and job.restoration.code.model_file == Path(model)
        copies = code_copies(Path(model), folder) if registry.is_file(model) and not is_fetched else {}
        self._copies = {copy: original for copy, original in copies.items() if not (job.resumed and copy.exists())}
        """The user's code files to copy, so that the run can be loaded anywhere. A resume never replaces a copy."""
        for copy, original in self._copies.items():
            if copy.exists() and copy.read_bytes() != original.read_bytes() and not folder.config.exists():
                raise UsageError(f"Training would overwrite {copy} with a copy of the model. Use a new --out.")

    def on_start(self) -> None:
        folder, resumed = self._job.folder, self._job.resumed
        folder.lock()
        folder.rewind(resumed.step if resumed else None)
        folder.write_config(storable(self._job.settings))
        for copy, original in self._copies.items():
            if not (resumed and copy.exists()):
                with replacing(copy) as scratch:
                    shutil.copyfile(original, scratch)
        if self._job.code:
            trust.remember(self._job.code)
        self._on_opened()
