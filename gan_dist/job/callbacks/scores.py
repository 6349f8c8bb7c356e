"""Score the EMA generator against the training data."""

from gan_dist.cluster.base import Cluster
from gan_dist.errors import UsageError
from gan_dist.inference.samples import generated_and_real, scored_pairs
from gan_dist.job.callbacks.base import LoopCallback, Moment
from gan_dist.job.callbacks.ema import EMA
from gan_dist.job.prepare import Job
from gan_dist.metrics import fidelity
from gan_dist.metrics.extractors import load_extractor
from gan_dist.metrics.scorer import Score, Scorer


class Scores(LoopCallback):
    dispensable = "scoring"

    def __init__(self, job: Job, ema: EMA) -> None:
        self._datasets, self._count, self._ema = job.datasets, job.settings.eval_count, ema
        self._scorer = Scorer(load_extractor(job.settings.features, job.settings.feature_weights), Cluster())
        if not {"generate", "translate"} & set(job.state.model.abilities):
            raise UsageError("--eval-every needs a model that generates or translates.")
        if min(self._count, *map(len, job.datasets)) < 2:
            raise UsageError("--eval-every needs two or more images, in the data and in --eval-count.")
        self._paired = job.state.model.paired
        if self._paired:
            self._datasets = scored_pairs(job.state.model, job.settings, self._count)
        self._latest: dict[int, Score] = {}

    def on_measure(self, moment: Moment) -> None:
        if moment.due.score:
            sides = generated_and_real(self._ema.model, self._datasets, self._count, seed=0)
            self._latest = {moment.step: self._scorer.score(*sides, self._paired)}
        if score := self._latest.get(moment.step):  # under async-sgd, a pause can save the same step a second time
            moment.score = score
            moment.values |= {
                f"eval/{'pairs' if metric in fidelity.NAMES else score.name}/{metric}": value
                for metric, value in score.values.items()
            }
