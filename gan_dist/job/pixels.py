"""Fill in the settings that record a new run's pixel types: 8-bit images, higher bit depths or masks."""

import dataclasses
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from gan_dist.data.dataset import Dataset
from gan_dist.data.guesses.pixel_types import CodingOptions, find_coding, is_clipped
from gan_dist.data.images.coding import Coding, Deep, Mask, codings_of, sides_of_domains
from gan_dist.data.sources.base import Source
from gan_dist.data.sources.pairs import Side
from gan_dist.errors import UsageError
from gan_dist.run_storage.checkpoint import Checkpoint
from gan_dist.settings.layers import data_paths
from gan_dist.settings.training import Settings


def survey(draft: Settings, sources: Sequence[Source], paired: bool, start: Checkpoint | None) -> dict[str, Any]:
    """Inspect the data's pixels, and return the changes to `draft`. `start` is the checkpoint of --init-from."""
    count, changes = len(sources), dict[str, Any]()
    if count == 1 and (draft.masks in ("a", "b") or draft.value_range_a or draft.value_range_b):
        raise UsageError("This model has one set of images, and no sides A and B. Give --masks all, or --value-range.")
    if draft.halves is None and isinstance(sources[0], Side):
        changes["halves"] = sources[0].is_half
    sides = [source for source in sources if isinstance(source, Side) and source.part]
    if draft.sides and (not sides or any(side.guess for side in sides)):
        raise UsageError(f"--sides {','.join(draft.sides)} names no two sides of pairs in one --data. Check the names.")
    changes["sides"] = tuple(sides[side].part for side in sides_of_domains(draft, paired, len(sides)))
    theirs = start.record.settings if start else {}
    earlier = codings_of(SimpleNamespace(**{"pixel_types": ()} | theirs), paired, count)
    has_alpha = 4 in (draft.channels, getattr(draft, "input_channels", None), theirs.get("channels"))
    is_open = data_paths(draft) and not draft.pixel_types
    given, found = codings_of(draft, paired, count), dict[int, Coding]()
    for at, side in enumerate(sides_of_domains(draft, paired, count)):
        name = "ab"[side] if count == 2 else "all"
        is_mask = None if draft.masks == "auto" else draft.masks in ("all", name)
        options = CodingOptions(is_mask, f"--masks {name}", earlier[at], not has_alpha, paired, any_range=count > 1)
        is_wanted = is_open or (is_mask and not isinstance(given[at], Mask))
        found[side] = find_coding(sources[at], options) if is_wanted else given[at]
    if draft.clip_values is None:
        changes["clip_values"] = any(map(is_clipped, sources, found.values()))
    if not draft.pixel_types or list(found.values()) != given:
        changes["pixel_types"] = tuple(str(found[side]) for side in sorted(found))
    return changes


def with_ranges(draft: Settings, datasets: Sequence[Dataset], paired: bool) -> Settings:
    """Record in the settings the values of black and white, where those were found from the files."""
    if draft.value_range:
        return draft
    ranges = [
        (d.coding.black, d.coding.white) if isinstance(d.coding, Deep) else tuple(d.summary.value_range)
        for d in datasets
    ]
    if len(ranges) == 2:
        a, b = (ranges[side] for side in sides_of_domains(draft, paired, 2))
        return dataclasses.replace(
            draft, value_range_a=draft.value_range_a or a, value_range_b=draft.value_range_b or b
        )
    return dataclasses.replace(draft, value_range=found.pop()) if len(found := set(ranges) - {()}) == 1 else draft
