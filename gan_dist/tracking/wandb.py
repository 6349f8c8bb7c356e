"""Weights & Biases, set up by WANDB_API_KEY, WANDB_PROJECT, WANDB_MODE and its other variables."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import wandb

from gan_dist.tracking.base import DEFAULT_PROJECT, Opened, Tracker


class WeightsAndBiases(Tracker):
    queues = True

    def __init__(self, folder: Path) -> None:
        os.environ.setdefault("WANDB_DIR", str(folder))
        os.environ.setdefault("WANDB_PROJECT", DEFAULT_PROJECT)
        self.destination = repr([os.environ.get(f"WANDB_{part}") for part in ("BASE_URL", "ENTITY", "PROJECT")])

    def open(self, run_id: str | None, name: str) -> Opened:
        # W&B's own record of the command, the code and the output would describe this process, and not the training.
        settings = wandb.Settings(console="off", x_disable_meta=True, disable_code=True, disable_job_creation=True)
        self._run = wandb.init(id=run_id, name=os.environ.get("WANDB_NAME", name), resume="allow", settings=settings)
        self._run.define_metric("*", step_metric="step")
        is_offline = self._run.offline or self._run.disabled
        return Opened(self._run.id, not (is_offline or self._run.resumed), is_offline)

    def send_settings(self, settings: Mapping[str, Any]) -> None:
        self._run.config.update(dict(settings), allow_val_change=True)

    def send_lines(self, lines: Sequence[Mapping[str, Any]]) -> None:
        for line in lines:
            self._run.log(dict(line))

    def send_sample(self, step: int, path: Path) -> None:
        self._run.log({"step": step, "samples": wandb.Image(str(path))})

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))
