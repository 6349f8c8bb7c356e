"""The settings that a new run takes from the source of --init-from."""

import contextlib
from typing import Any

from gan_dist.errors import UsageError
from gan_dist.protocol import registry
from gan_dist.protocol.model import Model
from gan_dist.run_storage.checkpoint import Checkpoint
from gan_dist.settings import migration
from gan_dist.settings.restoration import RestorationSettings
from gan_dist.settings.schema import Declaration, Resume, Size, annotations, check, declarations
from gan_dist.settings.training import AdversarialSettings, AugmentSettings, PairedSettings, Settings

_GENERAL = (Settings, AdversarialSettings, AugmentSettings, PairedSettings, RestorationSettings)


def inherited_settings(
    model_class: type[Model], name: str, source: Checkpoint, image_size: Size | None
) -> dict[str, Any]:
    """The source's settings that define the architecture, and a user's undeclared fields, which may define it too."""
    schema, stored = model_class.Settings, source.record.settings
    is_same_model = registry.short_name(name) in (registry.short_name(stored["model"]), "model")
    ancestors = [base.Settings for base in model_class.__mro__ if issubclass(base, Model)]
    if not (is_same_model or any(_fits(ancestor, stored) for ancestor in ancestors)):
        return {}
    known, theirs = annotations(schema).keys() & stored.keys(), {}
    for key in known:
        with contextlib.suppress(UsageError):  # such as a choice that only the source's subclass has
            theirs[key] = check(schema, {key: stored[key]}, bounded=False)[key]
    unfit = known - theirs.keys()
    values = migration.of_checkpoint(schema, theirs, str(source.path))
    common = _general_names(schema)
    if family := registry.family(model_class):
        common |= annotations(registry.find(family).Settings).keys()
    return {
        key: values[key]
        for key, declared in declarations(schema).items()
        if key in values.keys() - unfit
        and (
            declared.inherit == "always"
            or (declared.inherit == "same-size" and image_size in (None, stored["image_size"]))
            or (key not in common and declared == Declaration())
        )
    }


def _general_names(schema: type) -> set[str]:
    return set().union(*(annotations(base) for base in _GENERAL if issubclass(schema, base)))


def _fits(schema: type, stored: dict[str, Any]) -> bool:
    """Whether the stored run has every setting that is specific to `schema`, as a run of any subclass does."""
    optional = _general_names(schema) | migration.added(schema).keys()
    own = [
        name
        for name, declared in declarations(schema).items()
        if name not in optional and declared.resume is not Resume.UNSTORED
    ]
    return bool(own) and all(name in stored for name in own)
