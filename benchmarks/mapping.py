"""pix2pix with its defaults on a mapping with a known answer, at 64x32: mapping.py [MINUTES]"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from common import HERE, horovodrun, train

import gan_dist

sys.path.insert(0, str(HERE.parent / "tests"))
from boxes import error_ratio, write_boxes

with tempfile.TemporaryDirectory() as work:
    minutes = sys.argv[1] if sys.argv[1:] else 2
    data, out = write_boxes(Path(work, "data"), 300), Path(work, "run")
    lines = train(horovodrun(2), f"--model pix2pix --data {data} --minutes {minutes}", out)
    ratio = error_ratio(gan_dist.load(out), data)
print(f"after {lines[-1]['step']} steps, the held-out error is {np.round(ratio, 3)} of that of the mean image")
