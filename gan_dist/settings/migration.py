"""What earlier releases stored, turned into what this one would have stored. No other module knows of them.

A new setting of a built-in model gets a line in `_ADDED`, with the value under which stored runs go on as they did.
A user's model says the same with `setting(before=...)`.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from gan_dist.settings.schema import ALWAYS_STORED, annotations, check, declarations

Values = Mapping[str, Any]
_REMOVED = ("reader",)
_MENDED = (
    "without the held-out",
    "without --test-data",
    "beside their images",
    "links in a tar",
    "numeric order",
    "never written",
)
_IN_EVERY_RUN = ("model", "preset", "steps", "batch_size", "group_size", "image_size", "channels", "seed", "log_every")


def _d_mapping_layers(stored: Values) -> int:
    """It used to follow from the preset."""
    return stored.get("mapping_layers", 2) if stored.get("preset", "default") == "default" else 8


def _dropout_layers(stored: Values) -> int:
    """There used to be dropout only at 1/16 of the size and below."""
    return max(0, (stored.get("depth") or 0) - 5)


def _clips_values(stored: Values) -> bool:
    """Values used to be clipped always. That was meant where the range is a window, and no whole number of bits."""
    ranges = (stored.get(f"value_range{side}") or (0, 1) for side in ("", "_a", "_b"))
    return any(black not in (0, -1) or white not in (1, 255, 1023, 4095, 16383, 65535) for black, white in ranges)


def best_by(stored: Values) -> str | None:
    """The metric that ranks a run's checkpoints, if it is scored. That used to be fd for every model."""
    return stored.get("best_by") or ("fd" if stored.get("eval_every") and "patience" not in stored else None)


_ADDED: dict[str, dict[str, Any]] = {
    "gan_dist.settings.training": dict(
        clip_values=_clips_values, init_state=False, freeze_d=0, feature_weights=None, track=()
    )
    | dict(best_by=best_by, patience=0, patches_per_image=None, lpips="timm/vgg16.tv_in1k")
    | dict(augment=(), ada_target=0.6, ada_images=100_000, ada_p=None, ada_color=1.0, ada_cutout=False),
    "gan_dist.models.cyclegan": dict(norm="instance", dropout=0.0, depth=None, dropout_layers=None, backbone=None),
    "gan_dist.models.dcgan": dict(upsampling="transposed"),
    "gan_dist.models.pix2pix": dict(design="paper", norm="batch", blocks=9, dropout_layers=_dropout_layers),
    "gan_dist.models.projected": dict(g_norm="batch", base_size=256, grow_from=256, d_size=256),
    "gan_dist.models.style_alae": dict(design="separate"),
    "gan_dist.models.stylegan2": dict(style_size=None, d_mapping_layers=_d_mapping_layers, class_gain=1.0)
    | dict(fit_cpu=False, clamp=0.0, seeding="hash", first_side=4),
}
"""By the module that declares them. A function gets the stored settings."""
_ADDED_FOR_READING: dict[str, Any] = dict(split=None, frame_every=0, stream=False, halves=None) | dict(
    masks="none", sides=(), value_range_a=(), value_range_b=(), pixel_types=("uint8",)
)
"""These keep a stored run's data as it was. A new run that repeats its config.toml finds them out afresh."""


def of_checkpoint(schema: type, stored: Values, origin: str) -> dict[str, Any]:
    """A run's settings. Their ranges are not checked, because the run may be older than those."""
    return check(schema, _ADDED_FOR_READING | _completed(schema, stored), origin, bounded=False)


def of_config(schema: type, values: Values) -> dict[str, Any]:
    """A run's config.toml, yet to be checked. In one that a user has cut down, a missing key has its default."""
    return _completed(schema, values) if all(name in values for name in _IN_EVERY_RUN) else _without_removed(values)


def of_config_text(text: str) -> str:
    """The bytes of a path that are not UTF-8 used to be written as surrogates, which TOML forbids."""
    return re.sub(r"(?<!\\)\\udc(?=[89a-f][0-9a-f])", r"\\U0010FF", text)


def added(schema: type) -> dict[str, Any]:
    """The settings that a stored run may lack, each with the value that it then gets."""
    modules = [base.__module__ for base in reversed(schema.__mro__)]
    ours = {name: value for module in modules for name, value in _ADDED.get(module, {}).items()}
    theirs = {name: d.before for name, d in declarations(schema).items() if d.before is not ALWAYS_STORED}
    known = annotations(schema)
    return {name: value for name, value in (ours | theirs).items() if name in known}


def had_another_reader(stored: Values) -> bool:
    """Whether the run may have seen other images or classes in its files than today's reader does."""
    return stored.get("reader", 3 if "pixel_types" in stored else 1) < 3


def has_older_reading(stored: Values) -> bool:
    """Whether the run began before 1.1.0, which decodes some clips and PNG files differently."""
    return "clip_values" not in stored


def may_have_misread(stored: Values, readings: Iterable[str], has_other_classes: bool) -> bool:
    """`readings` say how its data is read today. Each phrase of `_MENDED` shows a rule that the run lacked."""
    is_mended = has_other_classes or any(phrase in reading for reading in readings for phrase in _MENDED)
    return had_another_reader(stored) or (has_older_reading(stored) and is_mended)


def unmarked_repairs(stored: Values) -> int:
    """How many of a stream's sampled images may have been repaired. Older runs did not note which ones were bad."""
    return 4 if has_older_reading(stored) else 0


def never_guessed_sides(stored: Values) -> bool:
    """Such a run on pairs had folders A and B, or else cut its images in two. A guess now might swap its sides."""
    return had_another_reader(stored) and "direction" in stored


def may_lack(tensor: str) -> bool:
    """An optimizer that wraps others used to store only its last iteration count and learning rate."""
    return "~" in tensor


def mended_since(release: str, *, is_fine_tuned: bool, has_own_batches: bool, has_noisy_scores: bool) -> str:
    """What a resumed run now does differently. It is told once, since its next checkpoint names this release."""
    changes = {
        "the EMA has no warm-up after --init-from": is_fine_tuned,
        "each phase has a real batch of its own": has_own_batches,
        "scores draw noise for each image, and are a new protocol": has_noisy_scores,
    }
    if release in ("", "1.0.0") and (found := "; ".join(change for change, applies in changes.items() if applies)):
        return f"This run began under an earlier release. From here on, as in the published recipe: {found}."
    return ""


def _completed(schema: type, stored: Values) -> dict[str, Any]:
    earlier = added(schema)
    derived = {name: rule(stored) for name, rule in earlier.items() if callable(rule) and stored.get(name) is None}
    return earlier | _without_removed(stored) | derived


def _without_removed(stored: Values) -> dict[str, Any]:
    return {name: value for name, value in stored.items() if name not in _REMOVED}
