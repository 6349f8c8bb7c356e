"""The small autoencoders whose outputs in diffusers are recorded."""

import json

import numpy as np
import safetensors.numpy
import seeded
from helpers import ROOT

RECORDED = np.load(ROOT / "tests/fixtures/autoencoders/reference.npz")
WEIGHTS = "diffusion_pytorch_model.safetensors"


def state_of(case):
    return seeded.weights(json.loads(str(RECORDED[f"{case}.json"]))["shapes"])


def folder_of(case, folder):
    folder.mkdir()
    safetensors.numpy.save_file(state_of(case), folder / WEIGHTS)
    (folder / "config.json").write_text(json.dumps(json.loads(str(RECORDED[f"{case}.json"]))["config"]))
    return folder
