"""Score the EMA generator against the training data. All ranks share the work."""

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

    def on_share(self, moment: StepContext) -> None:
        if moment.due.score:
            sides = everywhere(self._job.cluster, lambda: self._sides(moment))
            self._latest = {moment.step: self._scorer.score(*sides, self._job.state.model.paired)}
        if score := self._latest.get(moment.step):  # under async-sgd, a pause can save the same step a second time
            moment.score = score
            moment.values |= {
                f"eval/{'pairs' if metric in fidelity.NAMES else score.name}/{metric}": value
                for metric, value in score.values.items()
            }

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
    # These scores choose the best checkpoint, so the test split is kept for `evaluate`.
    return scored_pairs(model, job.settings, count, ["val"]) if model.paired else job.datasets
