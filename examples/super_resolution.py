"""A model that doubles pictures. Each is its own partner, since the input is read at half the size:

gan-dist train --model examples/super_resolution.py --data-a photos --data-b photos --image-size 64 --out runs/double
gan-dist translate runs/double small --out large
"""

from typing import Any

import keras
from keras import ops

import gan_dist
from gan_dist import Batch, Optimizer, Phase, nn


class Doubler(gan_dist.Model):
    Settings = gan_dist.PairedSettings
    domains, paired = {"a": None, "b": None}, True
    image_sizes = range(16, 513, 2)
    tiling = (1, 4)
    presets = {"default": dict(steps=2000, batch_size=16, channels=3, input_channels=3, ema_half_life=1000)}

    @classmethod
    def shape_of(cls, settings: Any, domain: str) -> tuple[int, int, int]:
        side = settings.image_size // 2 if domain == "a" else settings.image_size
        return side, side, 3

    def build(self) -> None:
        x = small = keras.Input([None, None, 3])
        for index in range(2):
            x = ops.relu(nn.Conv(32, 3, name=f"conv{index}")(x))
        large = keras.layers.Add(dtype="float32")([nn.Upsample()(small), nn.UpConv(3, stddev=0.01, name="detail")(x)])
        self.networks = {"generator": keras.Model(small, large)}
        self.optimizers = {"generator": Optimizer(keras.optimizers.Adam(1e-3), ["generator"])}

    def phases(self, stage: int) -> list[Phase]:
        return [Phase(self.losses, {"l1": "generator"})]

    def losses(self, batch: Batch) -> dict[str, Any]:
        small, large = batch.domains
        return {"l1": ops.mean(abs(self.networks["generator"](small) - large), axis=(1, 2, 3))}

    def translate(self, images: Any, direction: str) -> Any:
        return self.networks["generator"](images)
