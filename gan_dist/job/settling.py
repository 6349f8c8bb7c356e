"""What a new run's data settles where the user has said nothing, and what the user has to say."""

import contextlib
import typing
from collections.abc import Collection, Sequence
from typing import Any

from gan_dist.data.dataset import Dataset
from gan_dist.data.guesses.background import background_for
from gan_dist.data.guesses.side_roles import input_among
from gan_dist.data.guesses.sides import Middle, middle_among
from gan_dist.data.images.coding import sides_of_domains
from gan_dist.data.images.decode import LeftOut, Unreadable
from gan_dist.data.sources.base import Source, spread
from gan_dist.data.sources.pairs import Side
from gan_dist.errors import UsageError
from gan_dist.run_storage.checkpoint import Record
from gan_dist.settings.layers import data_paths
from gan_dist.settings.restoration import RestorationSettings
from gan_dist.settings.schema import annotations
from gan_dist.settings.training import PairedSettings, Settings

_WIDE, _PROBES = 1.5, 8


def settle(draft: Settings, sources: Sequence[Source], given: Collection[str], start: Record | None) -> dict[str, Any]:
    """The changes to `draft`, with which the sources have to be opened again. `given` names the user's settings."""
    changes = _sides(draft, sources, given, start)
    if isinstance(draft, RestorationSettings):
        is_swapped = isinstance(first := sources[0], Side) and changes.get("sides", [first.part])[0] != first.part
        changes |= _restoration(draft, sources[:: -1 if is_swapped else 1], given)
    is_open = data_paths(draft) and "background" not in given and draft.background == Settings.background
    if is_open and draft.channels != 4 and (colour := background_for(sources)) != draft.background:
        changes["background"] = colour
    return changes


def _restoration(draft: RestorationSettings, sources: Sequence[Source], given: Collection[str]) -> dict[str, Any]:
    """The degradation, and the scale, which pairs show by their sizes."""
    inputs, targets = sources
    draft.check_used(kind := draft.kind if inputs.degradation else "none")
    if kind != "none":
        return {"scale": draft.factor, "degrade": kind}
    if draft.degrade not in (None, "none") and "degrade" in given:
        raise UsageError(
            "These are pairs, which need no --degrade. To make other inputs, give only the targets as --data."
        )
    for index in spread(len(inputs), _PROBES):
        with contextlib.suppress(Unreadable, LeftOut):  # decoding reports the bad file later
            (height, width), (down, across) = (side.values(index).colours.shape[:2] for side in (inputs, targets))
            scale = round(down / height)
            if scale in typing.get_args(annotations(RestorationSettings)["scale"]) and draft.scale in (None, scale):
                return {"scale": scale, "degrade": "none"}
            remedy = "Swap the sides: the inputs come first." if down < height else "The scales are 1, 2, 3, 4 and 8."
            raise UsageError(
                f"{inputs.name(index)} is {width}x{height} and its target {across}x{down}. "
                + (f"That is not --scale {draft.scale}." if draft.scale and down >= height else remedy)
            )
    return {"scale": draft.factor, "degrade": "none"}


def _sides(draft: Settings, sources: Sequence[Source], given: Collection[str], start: Record | None) -> dict[str, Any]:
    """Sides A and B are in alphabetical order, which flags such as --direction and --masks rely on."""
    sides = [source for source in sources if isinstance(source, Side)]
    if draft.sides or not any(side.guess for side in sides):
        return {}
    a, b = (sides[at].part for at in sides_of_domains(draft, True, 2))
    theirs = start.settings if start and start.data_fingerprint else {}  # of --init-from
    theirs = {} if isinstance(draft, RestorationSettings) else theirs
    if "direction" in given or ("direction" in theirs and tuple(theirs.get("sides", (a, b))) == (a, b)):
        return {"sides": (a, b)}
    if (first := input_among(a, b)) is None:
        raise UsageError(
            f"{draft.data} has the sides {a} and {b}, whose names do not say which is the input. "
            f"Name that one first, as in --sides '{a},{b}'."
        )
    if isinstance(draft, PairedSettings) and not isinstance(draft, RestorationSettings):
        return {"sides": (a, b), "direction": ("a2b", "b2a")[first]}
    return {"sides": (b, a) if first else (a, b)}


def check_seams(draft: Settings, sources: Sequence[Source], given: Collection[str]) -> None:
    """Refuse to crop across the middle of pairs that lie side by side."""
    if "crop" in given or draft.crop != Settings.crop or not data_paths(draft):
        return
    for source in sources:
        (height, width), (down, across) = source.typical_shape(), draft.height_and_width
        is_cut = width >= _WIDE * height and across / down < 0.9 * width / height
        if is_cut and not isinstance(source, Side) and middle_among(source) is Middle.SEAM:
            raise UsageError(
                f"The images of {source.label} are pairs side by side, and a crop would cut across both halves. "
                "Use --model pix2pix, or give --crop center to crop them all the same."
            )


def check_alignment(draft: Settings, datasets: Sequence[Dataset], given: Collection[str]) -> None:
    if (problem := datasets[0].summary.misaligned) and not ("crop" in given and draft.crop == "center"):
        raise UsageError(f"{problem}\nIf they do line up about their centres, give --crop center.")
