"""Score the EMA generator against the training data, and keep the run's standing. All ranks share the work."""

import itertools
import statistics
import time
import typing
from collections.abc import Callable, Sequence

from gan_dist import console
from gan_dist.data import domains
from gan_dist.data.dataset import Dataset
from gan_dist.distributed.agreement import check_same, check_same_data
from gan_dist.distributed.cluster.sharing import everywhere
from gan_dist.errors import UsageError
from gan_dist.inference.compiled import CompiledModel
from gan_dist.inference.samples import generated_and_real, has_targets, lpips_for, scored_pairs, warn_of_training_pairs
from gan_dist.inference.whole_pairs import WholePairs
from gan_dist.job.callbacks.base import LoopCallback, StepContext
from gan_dist.job.callbacks.ema import EMA
from gan_dist.job.prepare import Job
from gan_dist.metrics import fidelity
from gan_dist.metrics.extractors import load_extractor
from gan_dist.metrics.scorer import Score, Scorer
from gan_dist.settings.restoration import RestorationSettings
from gan_dist.settings.training import OfRestoration
from gan_dist.step.results import StepReport

_LEAST_TIMED = 3


class _ByFeatures:
    def __init__(self, job: Job) -> None:
        s, cluster = job.settings, job.cluster
        self._job, self._extractor = job, cluster.together(lambda: load_extractor(s.features, s.feature_weights))
        check_same(cluster, self._extractor.weights, "feature networks", "Give every host the same file.")
        self._datasets = cluster.together(lambda: _scored_data(job))
        check_same_data(cluster, self._datasets)
        self._scorer = Scorer(self._extractor, cluster, cluster.together(lambda: lpips_for(job.state.model, s.lpips)))

    def describe(self) -> str:
        job, s = self._job, self._job.settings
        count = s.eval_count if "generate" in job.state.model.abilities else min(s.eval_count, len(self._datasets[0]))
        seconds = count * self._extractor.seconds_an_image(job.state.model.data_spec.shape) / job.cluster.size
        return f"{self._extractor.name} features, which take about {seconds:,.1f} s for {count:,} images"

    def ready(self, model: CompiledModel, warm: bool) -> Callable[[], Score]:
        """`warm` does now what only a first score has to."""
        job = self._job
        fake, real = everywhere(
            job.cluster, lambda: generated_and_real(model, self._datasets, job.settings.eval_count, 0)
        )
        if warm:
            self._scorer.warm_up(fake, real)
        return lambda: self._scorer.score(fake, real, has_targets(model.model))


class _ByWholePairs:
    def __init__(self, job: Job) -> None:
        self._job, self._pairs = job, job.cluster.together(lambda: _whole_pairs(job))
        self._pairs.check_same(job.cluster)

    def describe(self) -> str:
        return f"{self._pairs.count:,} whole images of {self._pairs.label}"

    def ready(self, model: CompiledModel, warm: bool) -> Callable[[], Score]:
        return lambda: self._pairs.score(model.model, self._job.cluster)


class Scores(LoopCallback):
    dispensable = "scoring"

    def __init__(self, job: Job, ema: EMA) -> None:
        """All ranks call this together."""
        self._job, self._ema, self._latest = job, ema, dict[int, Score]()
        self._judge = (_ByWholePairs if isinstance(job.settings, RestorationSettings) else _ByFeatures)(job)
        self._clock, self._news = list[tuple[int, float]](), ""

    def plan(self) -> list[tuple[str, str]]:
        s = self._job.settings
        if not self._job.cluster.is_chief:
            return []
        when = (
            "so often that they take a tenth of the time" if s.eval_every == "auto" else f"every {s.eval_every} steps"
        )
        patience = f"; stop after {s.patience} without a new best" if s.patience else ""
        return [("scores", f"{when}; best by {s.best_by}{patience}"), ("", self._judge.describe())]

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
        job, standing = self._job, self._job.standing
        take = self._judge.ready(everywhere(job.cluster, lambda: self._model(moment)), standing.eval_every == "auto")
        began = time.perf_counter()
        score = take()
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

    def _model(self, moment: StepContext) -> CompiledModel:
        self._ema.painter.wait()
        return self._ema.averages.show(moment.average)


def _whole_pairs(job: Job) -> WholePairs:
    model, s = job.state.model, job.state.model.settings
    if s.best_by not in fidelity.NAMES or (s.best_by, s.lpips) == ("lpips", "none"):
        raise UsageError(f"This run has no score {s.best_by}. Give --best-by psnr_y, or lpips without --lpips none.")
    sources, is_held_out = domains.pairs_to_score(model, s, s.eval_count, ["val"])
    if not is_held_out:
        warn_of_training_pairs(["val"])
    return WholePairs(model, sources, s.lpips)


def _scored_data(job: Job) -> list[Dataset]:
    model, count = job.state.model, job.settings.eval_count
    if not model.abilities:
        raise UsageError("--eval-every needs a model that generates, translates or reconstructs.")
    if min(count, *map(len, job.datasets)) < 2:
        raise UsageError("--eval-every needs two or more images, in the data and in --eval-count.")
    has_lpips = job.settings.best_by == "lpips" and "encode" in model.abilities and job.settings.lpips != "none"
    if job.settings.best_by in typing.get_args(OfRestoration) and not has_lpips:
        raise UsageError(
            f"This run has no score {job.settings.best_by}. Give --best-by fd, or for pairs l1, psnr or ssim."
        )
    if job.settings.best_by in fidelity.NAMES and not has_targets(model):
        raise UsageError(f"--best-by {job.settings.best_by} needs a model that learns from pairs. Give fd, or kid.")
    # These scores choose the best checkpoint, so the test split is kept for `evaluate`.
    return scored_pairs(model, job.settings, count, ["val"]) if has_targets(model) else job.datasets
