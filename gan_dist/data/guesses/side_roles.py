"""Which side of pairs is the input, by what the names of their folders or files mean."""

import re

_INPUTS = (
    "a x in input inputs src source sources before condition conditioning sketch sketches edges "
    "lr lrbicx small lq low lowres degraded noisy blur blurry blurred haze hazy rain rainy"
)
_TARGETS = (
    "b y out output outputs target targets after gt truth groundtruth ref reference "
    "hr gtmod large hq high highres clean clear sharp"
)
_IMAGES = "image images img imgs jpegimages rgb"
_ANNOTATIONS = "mask masks label labels seg segmentation annotation annotations depth normal normals"


def input_among(a: str, b: str) -> int | None:
    """0 or 1, or None if the names do not tell. The side whose names have no mark counts as images."""
    lead = _has(a, _INPUTS) - _has(a, _TARGETS) - _has(b, _INPUTS) + _has(b, _TARGETS)
    lead = lead or _has(a, _IMAGES) * _has(b, _ANNOTATIONS) - _has(b, _IMAGES) * _has(a, _ANNOTATIONS)
    return int(lead < 0) if lead else None


def names_both_roles(text: str) -> bool:
    return bool(_has(text, _INPUTS) and _has(text, _TARGETS))


def _has(name: str, words: str) -> int:
    name = "images" if name.startswith("all but ") else re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return int(not set(re.findall("[a-z]+", name)).isdisjoint(words.split()))
