"""MLflow, set up by MLFLOW_TRACKING_URI, MLFLOW_EXPERIMENT_NAME and its other variables."""

import os
import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import mlflow
from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException

from gan_dist.tracking.base import DEFAULT_PROJECT, Opened, Tracker


class MLflow(Tracker):
    def __init__(self, folder: Path) -> None:
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")  # the follower retries, and tells the user
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")
        self._rejected = set[str]()
        self.destination = mlflow.get_tracking_uri()

    def open(self, run_id: str | None, name: str) -> Opened:
        self._client = client = mlflow.MlflowClient()
        if found := next(filter(self._is_active, [run_id, os.environ.get("MLFLOW_RUN_ID")]), None):
            client.update_run(found, status="RUNNING")
        self._id = found or client.create_run(self._experiment(), run_name=name).info.run_id
        return Opened(self._id, is_new=self._id != run_id)

    def _is_active(self, run_id: str | None) -> bool:
        try:
            return bool(run_id and self._client.get_run(run_id).info.lifecycle_stage == "active")
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return False

    def _experiment(self) -> str:
        if given := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return given
        found = self._client.get_experiment_by_name(name := os.environ.get("MLFLOW_EXPERIMENT_NAME", DEFAULT_PROJECT))
        return found.experiment_id if found else self._client.create_experiment(name)

    def send_settings(self, settings: Mapping[str, Any]) -> None:
        """An MLflow parameter cannot change, so a setting that a resume has changed becomes a tag."""
        known, texts = self._client.get_run(self._id).data.params, {key: str(value) for key, value in settings.items()}
        params = [Param(key, text) for key, text in texts.items() if key not in known]
        tags = [RunTag(f"resumed/{key}", text) for key, text in texts.items() if known.get(key, text) != text]
        self._log("params", params)
        self._log("tags", tags)

    def send_lines(self, lines: Sequence[Mapping[str, Any]]) -> None:
        now = time.time_ns() // 10**6
        metrics = [
            Metric(re.sub(r"[^\w./ -]", "_", name), float(value), now, line["step"])
            for line in lines
            for name, value in line.items()
            if name != "step"
        ]
        self._log("metrics", metrics)

    def _log(self, kind: str, items: Sequence[Any]) -> None:
        """MLflow rejects a whole batch for one name. Then each name goes alone, and a rejected one is left out."""
        names = {item.key for item in items} - self._rejected
        try:
            self._client.log_batch(self._id, **{kind: [item for item in items if item.key in names]})
        except MlflowException as error:
            if error.error_code != "INVALID_PARAMETER_VALUE" or not self._is_active(self._id):
                raise
            if len(names) == 1:
                print(f"{min(names)} is left out: {error}", flush=True)
                self._rejected |= names
            for name in sorted(names - self._rejected):
                self._log(kind, [item for item in items if item.key == name])

    def send_sample(self, step: int, path: Path) -> None:
        self._client.log_artifact(self._id, str(path), "samples")

    def close(self, failed: bool) -> None:
        self._client.set_terminated(self._id, "FAILED" if failed else "FINISHED")
