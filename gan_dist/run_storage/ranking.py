"""Which checkpoints are the best. Only scores of one protocol are comparable."""

from collections.abc import Mapping
from typing import Any

from gan_dist.run_storage.checkpoint import Record
from gan_dist.settings import migration

_HIGHER_IS_BETTER = ("precision", "recall", "psnr", "ssim", "psnr_y", "ssim_y")


def metric_of(settings: Mapping[str, Any]) -> str:
    return migration.best_by(settings) or "fd"


def cost(score: Mapping[str, Any], metric: str) -> float:
    """The metric's value, with the sign under which lower is better."""
    return -score[metric] if metric in _HIGHER_IS_BETTER else score[metric]


def best_among(records: Mapping[int, Record]) -> int | None:
    """The best step, by the protocol and the metric of the latest score."""
    bests = _bests(records)
    return bests[max(bests)] if bests else None


def best_of_each_protocol(records: Mapping[int, Record]) -> set[int]:
    return set(_bests(records).values())


def beats(score: Mapping[str, Any], metric: str, records: Mapping[int, Record]) -> bool:
    return all(cost(score, metric) < rival for rival in _costs(records, score["protocol"], metric).values())


def _bests(records: Mapping[int, Record]) -> dict[int, int]:
    """For each scored step, the best one by its protocol and its metric. Of equals, that is the first."""
    bests = {}
    for step, record in records.items():
        if record.score and (costs := _costs(records, record.score["protocol"], metric_of(record.settings))):
            bests[step] = min(sorted(costs), key=costs.__getitem__)
    return bests


def _costs(records: Mapping[int, Record], protocol: Any, metric: str) -> dict[int, float]:
    scores = {step: record.score for step, record in records.items() if record.score and metric in record.score}
    return {step: cost(score, metric) for step, score in scores.items() if score["protocol"] == protocol}
