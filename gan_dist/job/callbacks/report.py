"""Write report.html at the end."""

from gan_dist.inference.reporting import describe
from gan_dist.job.callbacks.base import LoopCallback
from gan_dist.job.callbacks.ema import EMA
from gan_dist.job.prepare import Job
from gan_dist.output.page import claim_page, write_report


class Report(LoopCallback):
    dispensable = "writing the report"

    def __init__(self, job: Job, ema: EMA) -> None:
        self._job, self._ema = job, ema

    def on_end(self) -> None:
        folder = self._job.folder
        claim_page(folder.report)
        write_report(folder.report, [describe(folder, self._ema.averages.drawing, self._job.datasets)])
