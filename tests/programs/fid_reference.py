"""Write tests/fixtures/fid with pytorch-fid itself, on random weights. It needs torch, torchvision and pytorch-fid.

The weights follow from their names and shapes, so the test can make them again without PyTorch.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

FIXTURE = Path(__file__).parent.parent / "fixtures/fid"


def weights(shapes):
    random = np.random.default_rng(0)

    def draw(name, shape):
        if len(shape) > 1:
            return random.standard_normal(shape, np.float32) * np.float32(2 / np.prod(shape[1:])) ** 0.5
        return np.float32(random.uniform(0.8, 1.2, shape) - name.endswith(("bias", "mean")))

    return {name: draw(name, shape) for name, shape in shapes.items()}


def write_pictures(folder):
    random = np.random.default_rng(1)
    for side, block in (("real", 2), ("fake", 8)):
        (folder / side).mkdir()
        for index in range(12):
            pixels = random.integers(0, 256, (64 // block, 64 // block, 3), np.uint8).repeat(block, 0).repeat(block, 1)
            Image.fromarray(pixels).save(folder / side / f"{index:02}.png")
    return folder / "fake", folder / "real"


if __name__ == "__main__":
    import torch
    from pytorch_fid import fid_score, inception

    layout = inception._inception_v3(num_classes=1008, aux_logits=False, weights=None).state_dict()
    shapes = {name: list(x.shape) for name, x in layout.items() if not name.endswith("num_batches_tracked")}
    inception.load_state_dict_from_url = lambda *args, **kwargs: {
        n: torch.tensor(x) for n, x in weights(shapes).items()
    }
    network = inception.InceptionV3()
    with tempfile.TemporaryDirectory() as scratch:
        fake, real = (
            fid_score.get_activations(sorted(side.iterdir()), network, 12, num_workers=0)
            for side in write_pictures(Path(scratch))
        )
    # The function of pytorch-fid 0.3.0 needs a SciPy before 1.16.
    distance = fid_score.calculate_frechet_distance(fake.mean(0), np.cov(fake.T), real.mean(0), np.cov(real.T))
    FIXTURE.mkdir(exist_ok=True)
    (FIXTURE / "expected.json").write_text(json.dumps({"fid": distance, "shapes": shapes}) + "\n")
    np.save(FIXTURE / "features.npy", real[:1].astype(np.float32))
    table = torch.arange(24.0).reshape(4, 6)
    for name, zipped in (("old.pth", False), ("zip.pth", True)):
        small = {"view": table.T[1:, ::2], "count": torch.tensor(7), **torch.nn.BatchNorm2d(2).state_dict()}
        torch.save(small, FIXTURE / name, _use_new_zipfile_serialization=zipped)
