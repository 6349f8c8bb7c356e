"""Write metrics.jsonl, the same values for TensorBoard, and scores.jsonl."""

from pathlib import Path

from gan_dist.job.callbacks.base import LoopCallback, StepContext
from gan_dist.job.prepare import Job
from gan_dist.run_storage.logs import Log, add_score


class Logs(LoopCallback):
    dispensable = "writing the log"

    def __init__(self, job: Job) -> None:
        self._job = job

    def on_start(self) -> None:
        self.log = Log(self._job.folder, self._job.resumed.step if self._job.resumed else None)

    def on_log(self, step: int, values: dict[str, float]) -> None:
        self.log.write(values)

    def show(self, step: int, sample: Path) -> None:
        self.log.picture(step, sample)

    def on_state(self, moment: StepContext) -> None:
        if moment.score and moment.due.score:
            add_score(self._job.folder.scores, moment.step, moment.score.as_json())
