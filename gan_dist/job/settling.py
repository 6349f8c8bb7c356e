"""What a new run's data settles where the user has said nothing, and what the user has to say."""

from collections.abc import Collection, Sequence
from typing import Any

from gan_dist.data.dataset import Dataset
from gan_dist.data.guesses.background import background_for
from gan_dist.data.guesses.side_roles import input_among
from gan_dist.data.guesses.sides import Middle, middle_among
from gan_dist.data.images.coding import sides_of_domains
from gan_dist.data.sources.base import Source
from gan_dist.data.sources.pairs import Side
from gan_dist.errors import UsageError
from gan_dist.run_storage.checkpoint import Record
from gan_dist.settings.layers import data_paths
from gan_dist.settings.training import PairedSettings, Settings

_WIDE = 1.5


def settle(draft: Settings, sources: Sequence[Source], given: Collection[str], start: Record | None) -> dict[str, Any]:
    """The changes to `draft`, with which the sources have to be opened again. `given` names the user's settings."""
    changes = _sides(draft, sources, given, start)
    is_open = data_paths(draft) and "background" not in given and draft.background == Settings.background
    if is_open and draft.channels != 4 and (colour := background_for(sources)) != draft.background:
        changes["background"] = colour
    return changes


def _sides(draft: Settings, sources: Sequence[Source], given: Collection[str], start: Record | None) -> dict[str, Any]:
    """Sides A and B are in alphabetical order, which flags such as --direction and --masks rely on."""
    sides = [source for source in sources if isinstance(source, Side)]
    if draft.sides or not any(side.guess for side in sides):
        return {}
    a, b = (sides[at].part for at in sides_of_domains(draft, True, 2))
    theirs = start.settings if start and start.data_fingerprint else {}  # of --init-from
    if "direction" in given or ("direction" in theirs and tuple(theirs.get("sides", (a, b))) == (a, b)):
        return {"sides": (a, b)}
    if (first := input_among(a, b)) is None:
        raise UsageError(
            f"{draft.data} has the sides {a} and {b}, whose names do not say which is the input. "
            f"Name that one first, as in --sides '{a},{b}'."
        )
    if isinstance(draft, PairedSettings):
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
