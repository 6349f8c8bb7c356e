"""Take the run folder, and write down what defines the run."""

import shutil
from pathlib import Path

from gan_dist.errors import UsageError
from gan_dist.files import replacing
from gan_dist.job.callbacks.base import Callback
from gan_dist.job.prepare import Job
from gan_dist.protocol import registry, user_code
from gan_dist.settings.layers import storable


class OpenFolder(Callback):
    def __init__(self, job: Job) -> None:
        self._job, folder, model = job, job.folder, Path(job.settings.model)
        self._copies: dict[Path, Path] = {}
        """A user's code, by its place in the run, so that the run opens anywhere."""
        if registry.is_file(job.settings.model) and model.resolve() != folder.model_file.resolve():
            modules = user_code.own_modules(model)
            self._copies = {folder.modules / place: file for place, file in modules.items()}
            self._copies[folder.model_file] = model
        for copy, original in self._copies.items():
            if copy.exists() and copy.read_bytes() != original.read_bytes() and not folder.config.exists():
                raise UsageError(f"Training would overwrite {copy} with a copy of the model. Use a new --out.")

    def on_start(self) -> None:
        folder, resumed = self._job.folder, self._job.resumed
        folder.lock()
        folder.rewind(resumed.step if resumed else None)
        folder.write_config(storable(self._job.settings))
        for copy, original in self._copies.items():
            with replacing(copy) as scratch:
                shutil.copyfile(original, scratch)
