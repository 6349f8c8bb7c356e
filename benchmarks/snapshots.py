"""Write a StyleGAN2 file of the shape that NVIDIA publishes, with random weights: snapshots.py SIZE FILE.pkl"""

import sys
from pathlib import Path

import numpy as np

from gan_dist.run_storage.published import stylegan2
from gan_dist.run_storage.published.layout import Slot

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
from pickling import write_snapshot


def write(size: int, path: Path) -> Path:
    """At 1024 pixels that is ffhq.pkl, and at 256 one of the networks for transfer learning."""
    shape, rng = (
        stylegan2.Shape(size, 3, 512, 512, 32768 if size >= 512 else 16384, 512, 8, 0),
        np.random.default_rng(0),
    )

    def values(slot: Slot) -> np.ndarray:
        """As the official code initialises them, but with some noise, and with colours that stay in range."""
        if slot.theirs.endswith(("bias", "w_avg")):
            return np.full(slot.shape, slot.theirs.endswith("affine.bias"), np.float32)
        is_faint = slot.theirs.endswith(("torgb.weight", "noise_strength"))
        scale = 100 if slot.theirs.startswith("mapping") else 0.1 if is_faint else 1
        return np.asarray(scale * rng.standard_normal(slot.shape), np.float32)

    g = {slot.theirs: values(slot) for slot in stylegan2._generator_slots(shape)}
    d = {slot.theirs: values(slot) for slot in stylegan2._discriminator_slots(shape, True, 0)}
    return write_snapshot(path, G=g, D=d, G_ema=g)


if __name__ == "__main__":
    write(int(sys.argv[1]), Path(sys.argv[2]))
