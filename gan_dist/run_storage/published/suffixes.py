"""Which paths name published weights. A command asks this before it loads TensorFlow."""

from pathlib import Path


def has_suffix(path: Path) -> bool:
    return path.suffix.lower() in (".pkl", ".pth", ".pt")
