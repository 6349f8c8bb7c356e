"""Lay a preset, a stored run, a file and flags over one another, and refuse what contradicts itself."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gan_dist.errors import UsageError, suggest
from gan_dist.settings import batching
from gan_dist.settings.schema import check, flag
from gan_dist.settings.training import ADJUSTABLE, MACHINE, RIVALS, TRANSIENT

Values = Mapping[str, Any]
_BITWISE_ALLOWS = {"precision": ("float32", "auto"), "sync": ("sync-sgd",), "compress": ("none",)}
_DEFAULT_HALF_LIFE = 10_000.0


def resolve(
    schema: type, presets: Mapping[str, Values], file: Values, flags: Values, stored: Values, workers: int = 1
) -> Any:
    """All four are already checked against the schema. What follows from the data is left as None."""
    name = (dict(stored) | dict(file) | dict(flags)).get("preset", "default")
    if name not in presets:
        raise UsageError(f"This model has no preset {name!r}. {suggest(name, presets)}")
    inherited = {key: value for key, value in stored.items() if key not in MACHINE}
    values: dict[str, Any] = {}
    for layer in (check(schema, presets[name], f"the preset {name}"), inherited, file, flags):
        _lay(values, layer)
    settings = schema(**values)
    if settings.bitwise:
        settings = dataclasses.replace(settings, precision="float32")
    if settings.ema_decay is None and settings.ema_half_life is None:
        settings = dataclasses.replace(settings, ema_half_life=_DEFAULT_HALF_LIFE)
    chosen = any("group_size" in layer for layer in (file, flags))
    if settings.group_size is None or (settings.batch_size % settings.group_size and not chosen):
        settings = dataclasses.replace(settings, group_size=batching.default_group(settings.batch_size))
    if not any("batch_size" in layer or "group_size" in layer for layer in (stored, file, flags)):
        batch_size, group_size = batching.fitted(settings.batch_size, settings.group_size, workers)
        settings = dataclasses.replace(settings, batch_size=batch_size, group_size=group_size)
    _check_combination(settings)
    return settings


def _lay(values: dict[str, Any], layer: Values) -> None:
    given = {name for name, value in layer.items() if value is not None}
    for pair in RIVALS:
        if given.issuperset(pair):
            raise UsageError(f"Give {flag(pair[0])} or {flag(pair[1])}, not both.")
        for one, other in (pair, pair[::-1]):
            if one in given and other in values:
                values[other] = None
    if layer.get("bitwise"):
        values.update({name: allowed[0] for name, allowed in _BITWISE_ALLOWS.items()})
    values.update(layer)
    for name, allowed in _BITWISE_ALLOWS.items():
        if values.get("bitwise") and values[name] not in allowed:
            raise UsageError(f"--bitwise cannot go with {flag(name)} {values[name]}. Drop that, or pass --no-bitwise.")


def _check_combination(s: Any) -> None:
    if s.batch_size % s.group_size:
        fits = map(str, batching.divisors(s.batch_size))
        raise UsageError(
            f"--batch-size {s.batch_size} is not a multiple of --group-size {s.group_size}. "
            f"Group sizes that fit: {', '.join(fits)}."
        )
    if s.micro_batch and s.micro_batch < s.group_size:
        raise UsageError(
            f"--micro-batch {s.micro_batch} is less than one group. Give {s.group_size} or more, or a "
            "smaller --group-size."
        )
    if s.noise_scale and (s.sync != "sync-sgd" or s.batch_size == s.group_size):
        raise UsageError(
            "--noise-scale compares parts of a batch with the whole. It needs sync-sgd and two or more groups."
        )
    if s.tpu and (s.bitwise or s.precision == "float16"):
        raise UsageError("A TPU has neither the int64 of --bitwise nor float16. Leave that out, or --tpu.")
    if s.compress != "none" and s.sync == "async-sgd":
        raise UsageError("--compress shrinks an all-reduce, and async-sgd has none. Leave it out.")


def check_resume(given: Values, stored: Values, out: str | Path) -> None:
    """Refuse a change to anything that defines the run."""
    changes = [
        f"{flag(name)} is {_shown(stored[name])}, not {_shown(value)}"
        for name, value in given.items()
        if name in stored
        and value != stored[name]
        and name not in ADJUSTABLE
        and not is_data_path(name)
        and not (name == "group_size" and stored[name] % value == 0)
    ]
    if changes:
        raise UsageError(
            f"{out} holds a run whose {', and whose '.join(changes)}. To start another run, use a new --out."
        )


def is_data_path(name: str) -> bool:
    return name in ("data", "data_a", "data_b", "test_data")


def storable(settings: Any) -> dict[str, Any]:
    return {name: value for name, value in dataclasses.asdict(settings).items() if name not in TRANSIENT}


def _shown(value: Any) -> str:
    if isinstance(value, tuple):
        return ",".join(map(str, value)) or "none"
    return "not set" if value is None else str(value)
