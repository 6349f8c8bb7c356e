"""The chief's part of a run: everything that is written to the run folder."""

import dataclasses
import functools
import shutil
from pathlib import Path
from typing import NamedTuple

import tensorflow as tf

from gan_dist import console
from gan_dist.cluster.base import Cluster
from gan_dist.errors import UsageError
from gan_dist.files import replacing
from gan_dist.metrics.extractors import load_extractor
from gan_dist.metrics.scorer import Score, Scorer
from gan_dist.output import pictures
from gan_dist.output.checkpoint import Record, peek
from gan_dist.output.logs import Log
from gan_dist.output.report import write_report
from gan_dist.settings.resolve import storable
from gan_dist.training import domains, registry
from gan_dist.training.held_out import HeldOut
from gan_dist.training.job import Job
from gan_dist.training.meter import Meter
from gan_dist.training.model import can
from gan_dist.training.replicas import Drift
from gan_dist.training.shadow import Shadow
from gan_dist.training.showing import describe, generated_and_real
from gan_dist.training.state import Tensors
from gan_dist.training.trainer import StepReport


class Due(NamedTuple):
    log: bool
    sample: bool
    score: bool
    save: bool

    @property
    def needs_state(self) -> bool:
        return self.sample or self.score or self.save


class Recorder:
    def __init__(self, job: Job) -> None:
        """This reads and checks; `open` is the first to write."""
        self.job, self.trainer, self.folder = job, job.trainer, job.folder
        self.settings = s = job.trainer.settings
        self.note = ""
        """The latest figures, for the progress bar."""
        self._previewed = domains.preview_images(type(self.trainer.model), s, job.datasets)
        self._held_out = HeldOut(self.trainer) if s.test_data else None
        self._scorer = Scorer(load_extractor(s.features), Cluster()) if s.eval_every else None
        if self._scorer and not (self.trainer.model.latent_size or can(self.trainer.model, "translate")):
            raise UsageError("--eval-every needs a model that generates or translates.")
        if self._scorer and min(s.eval_count, *map(len, job.datasets)) < 2:
            raise UsageError("--eval-every needs two or more images, in the data and in --eval-count.")
        self._scores: dict[int, Score] = {}
        self._repaired = False
        copy = self.folder.model_file
        is_other = registry.is_file(s.model) and copy.exists() and copy.read_bytes() != Path(s.model).read_bytes()
        if is_other and not self.folder.config.exists():
            raise UsageError(f"Training would overwrite {copy} with a copy of the model. Use a new --out.")

    def open(self) -> None:
        record, s = self.job.record, self.settings
        self.folder.lock()
        self.folder.rewind(record.step if record else None)
        self.folder.write_config(storable(s))
        if registry.is_file(s.model) and Path(s.model).resolve() != self.folder.model_file.resolve():
            with replacing(self.folder.model_file) as scratch:
                shutil.copyfile(s.model, scratch)
        self._log = Log(self.folder, record.step if record else None)
        self._meter = Meter(s, self.trainer.draws * s.batch_size, self.trainer.step, record.seconds if record else 0.0)

    @functools.cached_property
    def shadow(self) -> Shadow:
        return Shadow(type(self.trainer.model), self.settings, self.trainer.model.classes)

    def observe(self, report: StepReport) -> None:
        self._meter.add(report)

    def count_repair(self, drift: Drift) -> None:
        self._meter.repairs += 1
        if not self._repaired:
            self._repaired = True
            message = f"At step {self.trainer.step}, {drift}. That is rounding, and every rank took rank 0's state."
            if self.settings.bitwise:
                console.warn(f"{message} These machines do not give the same bits, so --bitwise does not hold.")
            else:
                console.say(f"{message} The log counts such repairs as drift_repairs.")

    def record(self, due: Due, tensors: Tensors, extra: dict[str, float]) -> None:
        """The checkpoint comes last, so that whatever a resumed run keeps of the log is complete."""
        trainer = self.trainer
        progress = trainer.schedule.progress(max(0, trainer.step - 1))
        if due.needs_state:
            tensors = tensors | self.shadow.follow(tensors, progress)
        if due.score:
            self._scores = {trainer.step: self._score()}
        score = self._scores.get(trainer.step)  # under async-sgd, a pause can save one step a second time
        if score:
            extra = extra | {f"eval/{score.name}/{metric}": value for metric, value in score.values.items()}
        if due.log:
            held_out = self._held_out.losses() if self._held_out else {}
            self._write_line(self._meter.line(trainer.step) | held_out | extra)
        if due.sample:
            self._write_sample()
        if due.save or (score and self._is_best(score)):
            record = Record(
                trainer.step,
                storable(self.settings),
                domains.fingerprint(self.job.datasets),
                domains.origin(self.job.datasets),
                self.job.datasets[0].summary.classes,
                dataclasses.asdict(trainer.schedule),
                progress,
                self._meter.seconds,
                score.as_json() if score else None,
            )
            self.folder.save(record, tensors, self.settings.keep_checkpoints)
            pictures.save_progress(self.folder.animation, self.folder.samples())

    def finish(self) -> None:
        view = describe(self.folder, self.shadow.model, self.job.datasets)
        write_report(self.folder.report, [view])

    def _score(self) -> Score:
        assert self._scorer
        count = self.settings.eval_count
        fake, real = generated_and_real(self.shadow.model, self.job.datasets, count, seed=0)
        return self._scorer.score(fake, real)

    def _is_best(self, score: Score) -> bool:
        step = self.folder.best()
        best = None if step is None else peek(self.folder.checkpoint_path(step)).score
        return best is None or best["protocol"] != score.protocol or score.values["fd"] < best["fd"]

    def _write_line(self, line: dict[str, float]) -> None:
        self._log.write(line)
        losses = "".join(f"  {name[5:]} {value:.3f}" for name, value in line.items() if name.startswith("loss/"))
        speed = line["images_per_second"]
        self.note = f"{speed:.{2 if speed < 10 else 0}f} images/s{losses}"
        if parts := {name[8:]: value for name, value in line.items() if name.startswith("profile/")}:
            shares = (
                f"{name} {1000 * value:.1f} ms ({value / sum(parts.values()):.0%})" for name, value in parts.items()
            )
            console.say(f"step {line['step']}: {', '.join(shares)}")
        if "skipped_updates" in line and not self.trainer.loss_scale:
            console.warn(
                f"By step {line['step']}, {line['skipped_updates']} updates were not finite, and were skipped."
            )

    def _write_sample(self) -> None:
        rows = self.shadow.model.preview([tf.constant(images) for images in self._previewed])
        path = self.folder.sample_path(self.trainer.step)
        pictures.save_png(path, pictures.grid([pictures.to_pixels(row) for row in rows]))
        self._log.picture(self.trainer.step, path)
