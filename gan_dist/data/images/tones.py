"""Transfer curves and primaries that a file states without a profile, converted to sRGB as a viewer does."""

import numpy as np

_PQ, _HLG = 16, 18
_TO_BT709 = {
    9: [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],
    12: [[1.2249, -0.2249, 0.0], [-0.0421, 1.0421, 0.0], [-0.0196, -0.0786, 1.0983]],
}
"""From linear BT.2020 and Display P3. These and the two curves go by their codes in ITU-T H.273."""
_WHITE_NITS, _KNEE = 203, 0.8
"""HDR's reference white (ITU-R BT.2408), and the share of it above which highlights are compressed."""


def of_gamma(gamma: float) -> list[int] | None:
    """A table of 8-bit levels for a PNG's gamma chunk. None for the usual 1/2.2, which stands for sRGB."""
    if abs(2.2 * gamma - 1) < 0.05 or not 0.1 <= gamma <= 10:
        return None
    return _encoded(np.linspace(0, 1, 256) ** (1 / gamma)).tolist()


def is_wide(curve: int, primaries: int) -> bool:
    return curve in (_PQ, _HLG) or primaries in _TO_BT709


def of_video(signal: np.ndarray, curve: int, primaries: int) -> np.ndarray:
    """From [height, width, 3] between 0 and 1, to uint8."""
    if curve == _PQ:
        root = signal ** (32 / 2523)
        light = 10_000 / _WHITE_NITS * ((root - 107 / 128).clip(0) / (2413 / 128 - 2392 / 128 * root)) ** (8192 / 1305)
    elif curve == _HLG:  # on its reference display of 1,000 nits
        scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
        light = 1000 / _WHITE_NITS * scene * (scene @ np.array([[0.2627], [0.6780], [0.0593]], "f4")) ** 0.2
    else:
        light = np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    if primaries in _TO_BT709:
        light = (light @ np.array(_TO_BT709[primaries], np.float32).T).clip(0)
    if curve in (_PQ, _HLG):  # all channels alike, which keeps the hue
        peak = light.max(axis=-1, keepdims=True).clip(_KNEE)
        light *= (1 - (1 - _KNEE) ** 2 / (peak + 1 - 2 * _KNEE)) / peak
    return _encoded(light)


def _encoded(light: np.ndarray) -> np.ndarray:
    light = light.clip(0, 1)
    return np.rint(255 * np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)).astype("u1")
