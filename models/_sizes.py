"""The rectangles that a generator can reach by doubling its first feature maps."""

from collections.abc import Container


def doubles_from_four(height: int, width: int, shorter_sides: Container[int]) -> bool:
    """Whether doubling reaches this size from feature maps of 4 pixels on one side and 4 to 16 on the other."""
    shorter, longer = sorted((height, width))
    return shorter in shorter_sides and longer in range(shorter, 4 * shorter + 1, shorter // 4)
