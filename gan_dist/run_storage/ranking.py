"""Which checkpoints are the best. Only scores of one protocol are comparable."""

import json
from collections import defaultdict
from collections.abc import Mapping

from gan_dist.run_storage.checkpoint import Record


def best_among(records: Mapping[int, Record]) -> int | None:
    """The step with the lowest Fréchet distance, among those scored under the latest score's protocol."""
    ranked = _ranked(records)
    return max(ranked, key=max)[0] if ranked else None


def best_of_each_protocol(records: Mapping[int, Record]) -> set[int]:
    return {steps[0] for steps in _ranked(records)}


def _ranked(records: Mapping[int, Record]) -> list[list[int]]:
    """For each protocol, the steps that were scored by it, the best first."""
    scored = [(r.score["fd"], step, r.score["protocol"]) for step, r in records.items() if r.score]
    ranked = defaultdict(list)
    for _, step, protocol in sorted(scored):
        ranked[json.dumps(protocol, sort_keys=True)].append(step)
    return list(ranked.values())
