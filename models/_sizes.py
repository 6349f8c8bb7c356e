"""The rectangles that a generator can reach by doubling its first feature maps."""

from collections.abc import Container


def doubles_from_four(height: int, width: int, shorter_sides: Container[int]) -> bool:
    """Whether this size comes from maps that are 4 pixels on the shorter side, and up to 16 on the longer."""
    shorter, longer = sorted((height, width))
    return shorter in shorter_sides and longer in range(shorter, 4 * shorter + 1, shorter // 4)
