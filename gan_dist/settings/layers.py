"""Merge the settings of a preset, a stored run, a file and flags, and refuse contradictions."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from gan_dist import urls
from gan_dist.errors import UsageError, suggest
from gan_dist.settings import batching
from gan_dist.settings.schema import Declaration, Resume, check, declarations, flag
from gan_dist.settings.training import Settings

S = TypeVar("S", bound=Settings)
Values = Mapping[str, Any]
_DEFAULT_HALF_LIFE = 10_000.0


@dataclass(frozen=True)
class Layers:
    """Checked values. Flags override the file, which overrides the stored run, which overrides the preset."""

    stored: Values = field(default_factory=dict)
    file: Values = field(default_factory=dict)
    flags: Values = field(default_factory=dict)
    source: Values = field(default_factory=dict)
    """The settings inherited through --init-from. They override only the default preset."""
    chosen: Values = field(default_factory=dict)
    """The settings that --model auto chose. They override any preset."""

    @property
    def given(self) -> dict[str, Any]:
        return {**self.file, **self.flags}


def merge(schema: type[S], presets: Mapping[str, Values], layers: Layers, workers: int = 1) -> S:
    """Merge the layers. Settings that depend on the data or the machine are left unresolved."""
    declared, mentioned = declarations(schema), {**layers.stored, **layers.given}
    name = {**layers.chosen, **mentioned}.get("preset", "default")
    inherited = {key: value for key, value in layers.stored.items() if declared[key].resume is not Resume.MACHINE}
    values: dict[str, Any] = {}
    preset = preset_values(schema, presets, name)
    base = (preset, layers.source) if name == "default" else (layers.source, preset)
    for layer in (*base, layers.chosen, inherited, layers.file, layers.flags):
        _lay(values, layer, declared)
        _switch_scores(values, layer, is_flags=layer is layers.flags)
    if values.get("eval_every") == "auto":  # it is chosen once
        values["eval_every"] = layers.stored.get("eval_every") or "auto"
    asked = schema(**values)
    batch_size, group_size = asked.batch_size, asked.group_size
    if group_size is None or (batch_size % group_size and "group_size" not in layers.given):
        group_size = batching.default_group(batch_size)
    if not {"batch_size", "group_size"} & mentioned.keys():
        batch_size, group_size = batching.fitted(batch_size, group_size, workers)
    _check_combination(asked, batch_size, group_size)
    values |= {"batch_size": batch_size, "group_size": group_size}
    if asked.bitwise:
        values["precision"] = "float32"
    if asked.ema_decay is None and asked.ema_half_life is None:
        values["ema_half_life"] = _DEFAULT_HALF_LIFE
    return schema(**values)


def preset_values(schema: type, presets: Mapping[str, Values], name: str) -> dict[str, Any]:
    if name not in presets:
        raise UsageError(f"This model has no preset {name!r}. {suggest(name, presets)}")
    return check(schema, presets[name], f"the preset {name}")


def _lay(values: dict[str, Any], layer: Values, declared: Mapping[str, Declaration]) -> None:
    given = {name for name, value in layer.items() if value is not None}
    for pair in ((d.rival, name) for name, d in declared.items() if d.rival):
        if given.issuperset(pair):
            raise UsageError(f"Give {flag(pair[0])} or {flag(pair[1])}, not both.")
        for one, other in (pair, pair[::-1]):
            if one in given and other in values:
                values[other] = None
    allowed = {name: d.bitwise for name, d in declared.items() if d.bitwise}
    if layer.get("bitwise"):
        values.update({name: choices[0] for name, choices in allowed.items()})
    values.update(layer)
    for name, choices in allowed.items():
        if values.get("bitwise") and values[name] not in choices:
            raise UsageError(f"--bitwise cannot go with {flag(name)} {values[name]}. Drop that, or pass --no-bitwise.")


def _switch_scores(values: dict[str, Any], layer: Values, is_flags: bool) -> None:
    """The settings that need scores turn them on, and --eval-every 0 turns those settings off."""
    needing, is_off = [name for name in ("patience", "best_by") if layer.get(name)], layer.get("eval_every") == 0
    if needing and is_off and is_flags:
        raise UsageError(f"{flag(needing[0])} needs scores. Leave out --eval-every 0.")
    if needing:
        values["eval_every"] = values.get("eval_every") or "auto"
    elif is_off:
        values.update(patience=0, best_by=None)


def _check_combination(s: Settings, batch_size: int, group_size: int) -> None:
    if batch_size % group_size:
        raise UsageError(
            f"--batch-size {batch_size} is not a multiple of --group-size {group_size}. "
            f"Group sizes that fit: {', '.join(map(str, batching.divisors(batch_size)))}."
        )
    if s.micro_batch and s.micro_batch < group_size:
        raise UsageError(
            f"--micro-batch {s.micro_batch} is less than one group. "
            f"Give {group_size} or more, or a smaller --group-size."
        )
    if s.noise_scale and batch_size == group_size:
        raise UsageError("--noise-scale compares parts of a batch with the whole. It needs two or more groups.")
    if s.tpu and (s.bitwise or s.precision == "float16"):
        raise UsageError("A TPU has neither the int64 of --bitwise nor float16. Leave that out, or --tpu.")


def check_resume(schema: type, given: Values, stored: Values, out: str | Path) -> None:
    """Refuse a change to anything that defines the run."""
    declared, stored = declarations(schema), without_secrets(stored)
    changes = [
        f"{flag(name)} is {_shown(stored[name])}, not {_shown(value)}"
        for name, value in without_secrets(given).items()
        if name in stored and not _may_become(declared[name].resume, stored[name], value)
    ]
    if changes:
        raise UsageError(
            f"{out} holds a run whose {', and whose '.join(changes)}. To start another run, use a new --out."
        )


def _may_become(resume: Resume, old: Any, new: Any) -> bool:
    return old % new == 0 if resume is Resume.DIVISOR else old == new or resume is not Resume.FIXED


def storable(settings: Settings) -> dict[str, Any]:
    declared = declarations(type(settings))
    kept = {k: v for k, v in dataclasses.asdict(settings).items() if declared[k].resume is not Resume.UNSTORED}
    return without_secrets(kept)


def without_secrets(values: Values) -> dict[str, Any]:
    return {name: urls.public(value) if isinstance(value, str) else value for name, value in values.items()}


def data_paths(settings: Settings) -> dict[str, str]:
    """The settings that hold a data path, if they are set."""
    named = (name for name, declared in declarations(type(settings)).items() if declared.names_data)
    return {name: value for name in named if (value := getattr(settings, name))}


def _shown(value: Any) -> str:
    if isinstance(value, tuple):
        return ",".join(map(str, value)) or "none"
    return "not set" if value is None else str(value)
