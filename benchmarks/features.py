"""How well features tell spoilt images from real ones: features.py DATA [builtin dinov2 ...]"""

import sys

import numpy as np
from scipy.ndimage import gaussian_filter

from gan_dist.runtime.quiet import import_tensorflow

import_tensorflow()

from gan_dist.data.loading import cache  # noqa: E402
from gan_dist.data.sources.opening import open_source  # noqa: E402
from gan_dist.metrics.distances import frechet  # noqa: E402
from gan_dist.metrics.extractors import load_extractor  # noqa: E402
from gan_dist.settings.reading import ReadingSettings  # noqa: E402

COUNT = 2000
source = open_source(sys.argv[1], ReadingSettings(max_images=5 * COUNT))
dataset, random = cache.load(source, source.natural_size()), np.random.default_rng(0)
order = random.permutation(len(dataset))
images, labels = dataset.pixels[order], dataset.labels_of(order)
reference, real = images[:COUNT], images[COUNT : 2 * COUNT]
spoilt = {
    "blurred": gaussian_filter(real, (0, 1, 1, 0)),
    "noisy": (real + random.normal(0, 25, real.shape)).clip(0, 255).astype(np.uint8),
    "halves swapped": np.roll(real, real.shape[1] // 2, axis=1),
    "half of the classes": images[COUNT:][labels[COUNT:] < 5][:COUNT],
}
for name in ["pixels", *(sys.argv[2:] or ["builtin"])]:
    extract = (lambda x: x.reshape(len(x), -1) / 255) if name == "pixels" else load_extractor(name)
    base, *others = (
        np.concatenate([extract(part) for part in np.split(x, 40)]) for x in (reference, real, *spoilt.values())
    )
    floor, *distances = (frechet(base, other) for other in others)
    print(
        f"{name}: real {floor:.3g}; as multiples of that,",
        {k: round(d / floor, 1) for k, d in zip(spoilt, distances, strict=True)},
    )
