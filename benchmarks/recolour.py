"""A translation task with a known answer: grey Fashion-MNIST to the same clothes in other colours.

python benchmarks/recolour.py make FASHION_MNIST_FOLDER work
gan-dist train --model cyclegan --data-a work/a.npy --data-b work/b.npy --out work/run
python benchmarks/recolour.py score work work/run
"""

import sys
from pathlib import Path

import numpy as np

import gan_dist
from gan_dist.data.sources.arrays.opening import open_arrays


def recolour(grey: np.ndarray) -> np.ndarray:
    """Black becomes dark blue, and white becomes orange."""
    dark, light = np.array([10, 30, 120]), np.array([255, 150, 20])
    return np.rint(dark + grey / 255 * (light - dark)).astype(np.uint8)


def make(source: Path, work: Path) -> None:
    work.mkdir(parents=True, exist_ok=True)
    train, test = (
        open_arrays(source / f"{split}-images-idx3-ubyte.gz", None).images.load()[..., None].repeat(3, -1)
        for split in ("train", "t10k")
    )
    np.save(work / "a.npy", train[:30_000])
    np.save(work / "b.npy", recolour(train[30_000:]))
    np.save(work / "unseen.npy", test[:1000])


def score(work: Path, run: Path) -> None:
    grey, trained = np.load(work / "unseen.npy"), gan_dist.load(run)
    for direction, inputs, answers in (("a2b", grey, recolour(grey)), ("b2a", recolour(grey), grey)):
        if direction == "b2a" and trained.settings.model == "cut":
            break
        error = np.abs(np.array([trained.translate(image, direction) for image in inputs], float) - answers).mean()
        unchanged = np.abs(inputs.astype(float) - answers).mean()
        print(f"{direction}: mean absolute error {error:.1f}, unchanged {unchanged:.1f}, ratio {error / unchanged:.2f}")


if __name__ == "__main__":
    {"make": make, "score": score}[sys.argv[1]](*map(Path, sys.argv[2:]))
