"""A fast path for plain JPEG files, which most large data sets use. It gives Pillow's pixels without its copies."""

import numpy as np
import simplejpeg

FRAMES = b"\xc0\xc1\xc2"
"""The markers of a baseline, an extended and a progressive frame."""
_SCAN, _WITHOUT_EFFECT = 0xDA, b"\xe0\xdb\xc4\xdd\xfe"
"""JFIF, the tables, the restart interval and a comment. Others may hold an orientation or a colour profile."""
_COMPONENTS = {b"\1\x11", b"\1\x22", *(b"\1%c\2\x11\3\x11" % luma for luma in (0x11, 0x21, 0x22))}
"""The ID and the sampling factors of each component, for grey, 4:4:4, 4:2:2 and 4:2:0."""
_MOST_PIXELS = 2**24


def decode_plain(data: bytes, least_side: int | None) -> np.ndarray | None:
    """uint8 [height, width, 1 or 3]. None if the file is not plain, is damaged, or could be decoded smaller."""
    at, frame = 2, b""
    if not data.startswith(b"\xff\xd8"):
        return None
    while len(marker := data[at : at + 4]) == 4 and marker[0] == 0xFF and marker[1] != _SCAN:
        end = at + 2 + (marker[2] << 8 | marker[3])
        if marker[1] in FRAMES:
            frame = data[at + 4 : end]
        elif marker[1] not in _WITHOUT_EFFECT:
            return None
        at = end
    components = b"".join(frame[start : start + 2] for start in range(6, len(frame), 3))
    if components not in _COMPONENTS or frame[0] != 8:
        return None
    height, width = int.from_bytes(frame[1:3]), int.from_bytes(frame[3:5])
    if height * width > _MOST_PIXELS or (least_side and min(height, width) >= 2 * least_side):
        return None
    try:
        return simplejpeg.decode_jpeg(
            data, "GRAY" if len(components) == 2 else "RGB", fastdct=False, fastupsample=False
        )
    except ValueError:
        return None
