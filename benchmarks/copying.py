"""What `copying` gives for copies and for other real images: copying.py DATA SIZE

A fifth of the data, up to 1,000 images, is held out, and the rest stands for the training set.
"""

import io
import sys
import time

import numpy as np
from PIL import Image, ImageEnhance

from gan_dist.runtime.quiet import import_tensorflow

import_tensorflow()

from gan_dist.data.dataset import Decoded  # noqa: E402
from gan_dist.data.images.decode import to_array, to_image  # noqa: E402
from gan_dist.data.loading import cache  # noqa: E402
from gan_dist.data.sources.opening import open_source  # noqa: E402
from gan_dist.distributed.cluster.base import Cluster  # noqa: E402
from gan_dist.metrics.copying import Search  # noqa: E402
from gan_dist.metrics.scorer import Images  # noqa: E402
from gan_dist.settings.reading import ReadingSettings  # noqa: E402

random = np.random.default_rng(0)


def mirrored(pixels: np.ndarray) -> np.ndarray:
    return pixels[:, ::-1]


def shifted(pixels: np.ndarray) -> np.ndarray:
    top, left = random.integers(0, 7, 2)
    padded = np.pad(pixels, [(3, 3), (3, 3), (0, 0)], random.choice(["constant", "edge", "wrap"]))
    return padded[top : top + pixels.shape[0], left : left + pixels.shape[1]]


def recoloured(pixels: np.ndarray) -> np.ndarray:
    gains, gamma = random.uniform(0.9, 1.1, pixels.shape[-1]), random.uniform(0.85, 1.2)
    image = to_image((255 * gains * (pixels / 255) ** gamma + random.uniform(-10, 10)).clip(0, 255).astype(np.uint8))
    return to_array(ImageEnhance.Color(image).enhance(random.uniform(0.7, 1.3)))


def compressed(pixels: np.ndarray) -> np.ndarray:
    to_image(pixels).save(file := io.BytesIO(), "JPEG", quality=int(random.integers(30, 80)))
    return to_array(Image.open(file))


def all_four(pixels: np.ndarray) -> np.ndarray:
    return compressed(recoloured(shifted(mirrored(pixels))))


dataset = cache.load(open_source(sys.argv[1], ReadingSettings()), int(sys.argv[2]))
count = min(1000, len(dataset) // 5)
held_out, training = np.split(dataset.pixels[random.permutation(len(dataset))], [count])
sets = {"other real images": held_out}
for alter in (mirrored, shifted, recoloured, compressed, all_four):
    sets[alter.__name__] = np.array([alter(one) for one in training[random.choice(len(training), count, False)]])
tested, began = np.concatenate(list(sets.values())), time.perf_counter()
images = Images(len(tested), lambda rows: tested[rows.start : rows.stop], {}, int(sys.argv[2]) ** 2)
copies = Search(images, Cluster()).among(Decoded(training, None, dataset.summary), training.shape[1:])
print(f"{len(tested):,} against {len(training):,} in {time.perf_counter() - began:.1f} s; under {copies.threshold:.2f}")
shares = dict(zip(sets, (copies.ratios < copies.threshold).reshape(len(sets), -1).mean(axis=1), strict=True))
shares["half with all four"] = (shares["other real images"] + shares["all_four"]) / 2
print("; ".join(f"{name} {share:.3f}" for name, share in shares.items()))
