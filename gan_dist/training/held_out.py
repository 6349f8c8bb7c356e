"""The model's losses on images that it does not train on."""

import dataclasses
from collections import defaultdict

from gan_dist import hashing
from gan_dist.data.feed import Feed
from gan_dist.errors import UsageError
from gan_dist.training import domains, state
from gan_dist.training.trainer import Trainer


class HeldOut:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer, model = trainer, trainer.model
        s = dataclasses.replace(trainer.settings, max_images=None)
        sources = domains.open_domains(type(model), s, s.test_data, "test")
        datasets = [domains.decoded(source, model.stored_size(s), s) for source in sources]
        if domains.fingerprint(datasets) == domains.fingerprint(trainer.feed.datasets):
            raise UsageError(f"--test-data {s.test_data} is the training data. Give images that are held out.")
        if model.conditional and datasets[0].summary.classes != trainer.feed.datasets[0].summary.classes:
            raise UsageError(f"--test-data {s.test_data} needs the same classes as the training data.")
        self._feed = Feed(datasets, s.seed, s.batch_size, s.channels, range(s.batch_size))
        stock = [layer for _, layer, _ in state.impure_layers(model)]
        self._restless = {str(id(variable)): variable for layer in stock for variable in layer.variables}

    def losses(self) -> dict[str, float]:
        """Of one global batch, another at each step. Nothing is committed, so training does not notice."""
        trainer, size = self._trainer, self._trainer.settings.batch_size
        chunk = min(trainer.chunk, len(trainer.feed.rows))
        reals, before = self._feed.read(trainer.step)[0], state.read(self._restless)
        totals: dict[str, float] = defaultdict(float)
        for index, phase in enumerate(trainer.phases()):
            whole = trainer.inputs(reals, 0, hashing.key(hashing.Purpose.HELD_OUT, trainer.step, index))
            for start in range(0, size, chunk):
                part = whole.part(start, start + chunk)
                for name, loss in phase.mean_losses(part).items():
                    totals[f"test_loss/{name}"] += float(loss) * len(part.labels) / size
        state.assign(self._restless, before)
        return totals
