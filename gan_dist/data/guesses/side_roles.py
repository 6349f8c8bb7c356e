"""Which side of pairs is the input, by what the names of their folders or files mean."""

import re

_INPUTS = (
    "a x in input inputs src source sources before condition conditioning sketch sketches edges "
    "lr lq low lowres degraded noisy blur blurry blurred haze hazy rain rainy"
)
_TARGETS = (
    "b y out output outputs target targets after gt truth groundtruth ref reference "
    "hr hq high highres clean clear sharp"
)
_IMAGES = "image images img imgs jpegimages rgb"
_ANNOTATIONS = "mask masks label labels seg segmentation annotation annotations depth normal normals"


def input_among(a: str, b: str) -> int | None:
    """0 or 1, or None if the names do not tell. The side whose names have no mark counts as images."""

    def has(name: str, words: str) -> int:
        name = "images" if name.startswith("all but ") else re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()
        return int(not set(re.findall("[a-z]+", name)).isdisjoint(words.split()))

    lead = has(a, _INPUTS) - has(a, _TARGETS) - has(b, _INPUTS) + has(b, _TARGETS)
    lead = lead or has(a, _IMAGES) * has(b, _ANNOTATIONS) - has(b, _IMAGES) * has(a, _ANNOTATIONS)
    return int(lead < 0) if lead else None
