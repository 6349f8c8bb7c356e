"""Which paths are named like published weights, whether or not the file is still there."""

from pathlib import Path


def has_suffix(path: Path) -> bool:
    return path.name.lower().endswith((".pkl", ".pth", ".pt", ".ckpt", ".pth.tar", ".pt.tar"))
