"""Score the EMA generator against the training data, and keep the run's standing. All ranks share the work."""

import itertools
import statistics
import time
from collections.abc import Sequence

from gan_dist import console
from gan_dist.data.dataset import Dataset
from gan_dist.distributed.agreement import check_same, check_same_data
from gan_dist.distributed.cluster.sharing import everywhere
from gan_dist.errors import UsageError
from gan_dist.inference.samples import generated_and_real, scored_pairs
from gan_dist.job.callbacks.base import LoopCallback, StepContext
from gan_dist.job.callbacks.ema import EMA
from gan_dist.job.prepare import Job
from gan_dist.metrics import fidelity
from gan_dist.metrics.extractors import load_extractor
from gan_dist.metrics.scorer import Images, Score, Scorer
from gan_dist.step.results import StepReport

_LEAST_TIMED = 3


class Scores(LoopCallback):
    dispensable = "scoring"

    def __init__(self, job: Job, ema: EMA) -> None:
        """All ranks call this together."""
        s, cluster = job.settings, job.cluster
        self._job, self._ema, self._latest = job, ema, dict[int, Score]()
        self.extractor = cluster.together(lambda: load_extractor(s.features, s.feature_weights))
        check_same(cluster, self.extractor.weights, "feature networks", "Give every host the same file.")
        self._datasets = cluster.together(lambda: _scored_data(job))
        check_same_data(cluster, self._datasets)
        self._scorer = Scorer(self.extractor, cluster)
        self._clock, self._news = list[tuple[int, float]](), ""

    def plan(self) -> list[tuple[str, str]]:
        job, s = self._job, self._job.settings
        if not job.cluster.is_chief:
            return []
        count = s.eval_count if "generate" in job.state.model.abilities else min(s.eval_count, len(self._datasets[0]))
        seconds = count * self.extractor.seconds_an_image(job.state.model.data_spec.shape) / job.cluster.size
        when = (
            "so often that they take a tenth of the time" if s.eval_every == "auto" else f"every {s.eval_every} steps"
        )
        patience = f"; stop after {s.patience} without a new best" if s.patience else ""
        return [
            ("scores", f"{when}; best by {s.best_by}{patience}"),
            ("", f"{self.extractor.name} features, which take about {seconds:,.1f} s for {count:,} images"),
        ]

    def on_step(self, step: int, reports: Sequence[StepReport]) -> None:
        if self._job.standing.eval_every == "auto" and step > self._job.standing.grown:
            self._clock.append((step, time.perf_counter()))

    def on_share(self, moment: StepContext) -> None:
        if moment.due.score:
            self._take(moment)
        if score := self._latest.get(moment.step):  # under async-sgd, a pause can save the same step a second time
            moment.score = score
            moment.values |= {
                f"eval/{'pairs' if metric in fidelity.NAMES else score.name}/{metric}": value
                for metric, value in score.values.items()
            }

    def _take(self, moment: StepContext) -> None:
        job, model, standing = self._job, self._job.state.model, self._job.standing
        fake, real = everywhere(job.cluster, lambda: self._sides(moment))
        if standing.eval_every == "auto":  # time only what every score has to do
            self._scorer.warm_up(fake, real)
        began = time.perf_counter()
        score = self._scorer.score(fake, real, model.paired)
        self._latest, seconds = {moment.step: score}, time.perf_counter() - began

        def judge() -> tuple[bool, float | None]:
            return job.folder.would_be_best(score.as_json(), str(job.settings.best_by)), self._seconds_a_step()

        moment.is_best, pace = job.cluster.on_chief(judge)
        standing.count(moment.step, moment.is_best)
        if standing.eval_every == "auto" and pace:
            standing.choose_interval(seconds := job.cluster.broadcast(seconds), pace)
            self._news = f"A score takes {seconds:,.1f} s, so --eval-every is {standing.eval_every}."
            if (job.settings.steps - moment.step) // standing.interval(job.settings.steps) < standing.patience:
                self._news += " Within --steps, that leaves fewer scores than --patience."

    def on_state(self, moment: StepContext) -> None:
        if news := self._news:
            self._news = ""
            console.say(news)
            self._job.folder.write_config(self._job.standing.stored(self._job.settings))

    def _seconds_a_step(self) -> float | None:
        """The median leaves out the steps that were compiled, or that drew or saved."""
        spans = itertools.pairwise(self._clock)
        paces = [(then - now) / (later - step) for (step, now), (later, then) in spans if later > step]
        return statistics.median(paces) if len(paces) >= _LEAST_TIMED else None

    def _sides(self, moment: StepContext) -> tuple[Images, Images]:
        self._ema.painter.wait()
        model = self._ema.averages.show(moment.average)
        return generated_and_real(model, self._datasets, self._job.settings.eval_count, seed=0)


def _scored_data(job: Job) -> list[Dataset]:
    model, count = job.state.model, job.settings.eval_count
    if not model.abilities:
        raise UsageError("--eval-every needs a model that generates, translates or reconstructs.")
    if min(count, *map(len, job.datasets)) < 2:
        raise UsageError("--eval-every needs two or more images, in the data and in --eval-count.")
    if job.settings.best_by in fidelity.NAMES and not model.paired:
        raise UsageError(f"--best-by {job.settings.best_by} needs a model that learns from pairs. Give fd, or kid.")
    # These scores choose the best checkpoint, so the test split is kept for `evaluate`.
    return scored_pairs(model, job.settings, count, ["val"]) if model.paired else job.datasets
