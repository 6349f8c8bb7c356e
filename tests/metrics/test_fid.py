"""The standard FID, against what pytorch-fid gave for the same random weights. See programs/fid_reference.py."""

import json
import os
import pickle

import numpy as np
import pytest
from helpers import write_images
from pickling import write_state_dict
from PIL import Image
from programs.fid_reference import FIXTURE, weights, write_pictures

from gan_dist.metrics import extractors, fid
from gan_dist.pickles import arrays, files


@pytest.mark.parametrize("name", ["old.pth", "zip.pth"])
def test_files_that_torch_wrote_are_read(name):
    state = files.read_state_dict(FIXTURE / name)
    np.testing.assert_array_equal(state["view"], np.arange(24).reshape(4, 6).T[1:, ::2])
    assert state["count"] == 7 and state["running_var"].tolist() == [1, 1]


def test_no_code_is_run_and_no_tensor_reaches_outside(tmp_path, refused):
    class Harmful:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "a.pth").write_bytes(pickle.dumps(Harmful()))
    words = ["evaluate", write_images(tmp_path / "data", ["a.png"]), "--data", tmp_path / "data", "--features", "fid"]
    assert (
        "no code is run" in refused(*words, "--feature-weights", tmp_path / "a.pth") and not (tmp_path / "ran").exists()
    )
    assert fid.STANDARD_FILE in refused(*words)
    with pytest.raises(ValueError, match="outside"):
        arrays.view(arrays.Storage(np.dtype("f4"), bytes(16)), 1, (2, 2), (2, 1))


@pytest.mark.slow
def test_the_number_is_pytorch_fids_and_is_called_fid_only_with_its_file(tmp_path, command, monkeypatch):
    expected = json.loads((FIXTURE / "expected.json").read_text())
    file = write_state_dict(tmp_path / "weights.pth", weights(expected["shapes"]))
    fake, real = write_pictures(tmp_path)
    features = extractors.load_extractor("fid", str(file))(np.array(Image.open(real / "00.png"))[None])
    np.testing.assert_allclose(features, np.load(FIXTURE / "features.npy"), atol=1e-4 * features.max())
    words = ["evaluate", fake, "--data", real, "--features", "fid", "--feature-weights", file]
    text = command(*words, "--count", 2)[1]
    assert "fd-custom-inception" in text and "not the standard" in text and "FID" not in text
    monkeypatch.setattr(fid, "STANDARD_DIGEST", extractors._digest(file))
    score = json.loads(next(line for line in command(*words, "--json")[1].splitlines() if line.startswith("{")))
    assert score["fid"] == pytest.approx(expected["fid"], rel=1e-3) and "bilinear" in score["protocol"]["resize"]
