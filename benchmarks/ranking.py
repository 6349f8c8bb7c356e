"""How well cheap features rank a run's checkpoints, against DINOv2 at its full size: ranking.py FEATURES RUN...

FEATURES is a list such as builtin,dinov2-84. Each compares all the training images with as many generated ones.
"""

import sys
import time

import numpy as np
from scipy.stats import spearmanr

from gan_dist.runtime.quiet import import_tensorflow

import_tensorflow()

from gan_dist.inference.samples import generated_and_real  # noqa: E402
from gan_dist.inference.trained import open_trained  # noqa: E402
from gan_dist.metrics.distances import frechet  # noqa: E402
from gan_dist.metrics.extractors import load_extractor  # noqa: E402
from gan_dist.metrics.scorer import Images  # noqa: E402
from gan_dist.run_storage.folder import RunFolder  # noqa: E402
from gan_dist.runtime.launcher import detect  # noqa: E402
from gan_dist.runtime.threads import claim_threads  # noqa: E402

REFERENCE, CHECKPOINTS = "dinov2", 8
claim_threads(detect(), False)
extractors = {name: load_extractor(name) for name in (REFERENCE, *sys.argv[1].split(","))}
seconds = dict.fromkeys(extractors, 0.0)


def features(images: Images) -> dict[str, np.ndarray]:
    blocks, found = [range(at, min(at + images.block, images.count)) for at in range(0, images.count, images.block)], {}
    pixels = list(map(images.read, blocks))
    for name, extractor in extractors.items():
        extractor(pixels[0][:1])  # the first call traces
        began = time.perf_counter()
        found[name] = np.concatenate(list(map(extractor, pixels)))
        seconds[name] += time.perf_counter() - began
    return found


reals = {}
for path in sys.argv[2:]:
    steps, distances = list(RunFolder(path).checkpoints()), []
    steps = [steps[at] for at in np.unique(np.linspace(0, len(steps) - 1, CHECKPOINTS).round().astype(int))]
    for step in steps:
        datasets = (run := open_trained(path, step)).training_data()
        fake, real = generated_and_real(run.compiled, datasets, len(datasets[0]), seed=0)
        if (key := str(real.origin)) not in reals:
            reals[key] = features(real)
        distances.append([frechet(reals[key][name], own) for name, own in features(fake).items()])
    print(f"{path}, steps {steps}")
    for name, own in zip(extractors, np.transpose(distances), strict=True):
        correlation = spearmanr(own, np.transpose(distances)[0]).statistic
        print(f"  {name:<11} {correlation:.2f}  {' '.join(f'{value:.4g}' for value in own)}", flush=True)
print("cost:", ", ".join(f"{name} {own / seconds[REFERENCE]:.3f}" for name, own in seconds.items()))
