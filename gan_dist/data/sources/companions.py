"""Masks and other maps that lie beside their images, as 17.mask.png does beside 17.jpg."""

import posixpath
import re
from collections.abc import Callable, Iterable

import numpy as np

_ROLE = re.compile(r"[._-](mask|seg|segmentation|label|labels|depth|matte)\.\w+$", re.IGNORECASE)
_LAST_WORD = re.compile(r"(\.\w+|[_-](img|image|rgb|photo|color))$", re.IGNORECASE)


def among(names: Callable[[], Iterable[str]]) -> list[int]:
    """Their places among the names."""
    marked = {at: hash(name[: match.start()]) for at, name in enumerate(names()) if (match := _ROLE.search(name))}
    stems = (posixpath.splitext(name)[0] for at, name in enumerate(names() if marked else ()) if at not in marked)
    keys = np.fromiter((hash(key) for stem in stems for key in (stem, _LAST_WORD.sub("", stem))), np.int64)
    return np.array(list(marked), int)[np.isin(list(marked.values()), keys)].tolist()
