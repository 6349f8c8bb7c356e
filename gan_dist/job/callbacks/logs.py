"""Write metrics.jsonl, and the same for TensorBoard."""

from gan_dist.job.callbacks.base import Callback
from gan_dist.job.prepare import Job
from gan_dist.output.logs import Log


class Logs(Callback):
    dispensable = "writing the log"

    def __init__(self, job: Job) -> None:
        self._job = job

    def on_start(self) -> None:
        self.log = Log(self._job.folder, self._job.resumed.step if self._job.resumed else None)

    def on_log(self, step: int, values: dict[str, float]) -> None:
        self.log.write(values)
