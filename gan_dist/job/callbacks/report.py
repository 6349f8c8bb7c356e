"""Write report.html at the end."""

from gan_dist.inference.reporting import describe
from gan_dist.job.callbacks.average import Average
from gan_dist.job.callbacks.base import Callback
from gan_dist.job.prepare import Job
from gan_dist.output.report import claim_page, write_report


class Report(Callback):
    dispensable = "writing the report"

    def __init__(self, job: Job, average: Average) -> None:
        self._job, self._average = job, average

    def on_end(self) -> None:
        folder = self._job.folder
        claim_page(folder.report)
        write_report(folder.report, [describe(folder, self._average.model, self._job.datasets)])
