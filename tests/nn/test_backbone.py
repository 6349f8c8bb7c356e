"""The frozen ResNet, and where its weights come from."""

import re
import sys

import numpy as np
import pytest
from helpers import ROOT, finish, in_pass, skipped_if_offline, write_resnet

import gan_dist
from gan_dist import hub, nn
from gan_dist.metrics import dinov2
from gan_dist.nn import pretrained


@pytest.mark.parametrize("kind", ["basic", "bottleneck", pytest.param("pretrained", marks=pytest.mark.slow)])
def test_the_features_are_timms_stages_mixed_from_the_top_down(kind):
    """See programs/resnet_reference.py."""
    recorded = np.load(ROOT / "tests/fixtures/resnet/stages.npz")
    images, stages = recorded["images"], [recorded[f"{kind}{index}"] for index in range(3)]
    backbone = (
        "timm/resnet18.a1_in1k" if kind == "pretrained" else str(ROOT / f"tests/fixtures/resnet/{kind}.safetensors")
    )
    expected = [x @ pretrained._mixing(index, x.shape[-1], 8).kernel[0, 0] for index, x in enumerate(stages)]
    for index in (1, 0):
        expected[index] += expected[index + 1].repeat(2, axis=1).repeat(2, axis=2)
    with skipped_if_offline():
        features = nn.ProjectedFeatures(backbone, width=8)
    for found, right in zip(nn.ResNetFeatures(backbone)(images), stages, strict=True):
        np.testing.assert_allclose(found, right, atol=1e-4 * np.abs(right).max())
    for cpu_forms in (False, True):
        with in_pass(1, cpu_forms=cpu_forms):
            for found, right in zip(features(images), expected, strict=True):
                np.testing.assert_allclose(found, right, atol=1e-4 * np.abs(right).max())
    np.testing.assert_allclose(features(images[..., :1])[0], features(images[..., [0, 0, 0]])[0], atol=1e-5)


@pytest.mark.parametrize("lost", [0.3, 0.9])
def test_a_file_whose_tail_is_zeros_is_refused(tmp_path, lost):
    content = (path := write_resnet(tmp_path / "net.safetensors")).read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    path.write_bytes(content[: len(content) - round(lost * (len(content) - start))].ljust(len(content), b"\0"))
    with pytest.raises(gan_dist.UsageError, match=r"net.safetensors is damaged: \S+ is all zeros"):
        nn.ProjectedFeatures(str(path))


def test_every_download_names_its_revision(monkeypatch):
    asked = []
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, revision: asked.append(revision) or "file")
    dinov2.download(), *map(hub.locate, hub.REVISIONS)
    assert len(asked) == 4 and all(re.fullmatch("[0-9a-f]{40}", revision) for revision in asked)


def test_what_is_no_resnet_is_refused(tmp_path):
    (tmp_path / "text.safetensors").write_text("no")
    for backbone, message in (
        (tmp_path / "text.safetensors", "not a whole .safetensors"),
        ("weights/absent.safetensors", "not a file"),
    ):
        with pytest.raises(gan_dist.UsageError, match=message):
            nn.ProjectedFeatures(str(backbone))


@pytest.mark.slow
def test_offline_the_message_says_how_to_bring_the_weights(tmp_path):
    command = [
        sys.executable,
        "-m",
        "gan_dist.train",
        "--model",
        "projected",
        "--max-images",
        9,
        "--out",
        tmp_path / "run",
    ]
    text = finish(command, tmp_path, status=2, env={"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")})
    assert f"--revision {hub.REVISIONS['timm/resnet18.a1_in1k']}" in text and "give that file here" in text
    assert not (tmp_path / "run").exists()
