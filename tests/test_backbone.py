"""The frozen ResNet, and where its weights come from."""

import sys

import numpy as np
import pytest
import tensorflow as tf
from helpers import finish, in_pass, skipped_if_offline, write_resnet
from safetensors.numpy import load_file

import gan_dist
from gan_dist import nn
from gan_dist.nn import projected, resnet


def stages_as_pytorch_has_them(stored, images):
    def layer(x, conv, norm, stride=1):
        kernel = stored[f"{conv}.weight"].transpose(2, 3, 1, 0)
        x = tf.nn.conv2d(x, kernel, stride, [[0, 0], *[[len(kernel) // 2] * 2] * 2, [0, 0]]).numpy()
        x = (x - stored[f"{norm}.running_mean"]) / np.sqrt(stored[f"{norm}.running_var"] + 1e-5)
        return x * stored[f"{norm}.weight"] + stored[f"{norm}.bias"]

    x = ((images / 2 + 0.5 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).astype(np.float32)
    x = np.pad(layer(x, "conv1", "bn1", 2).clip(0), [(0, 0), (1, 1), (1, 1), (0, 0)], constant_values=-np.inf)
    x = tf.nn.max_pool2d(x, 3, 2, "VALID").numpy()
    for stage in (1, 2, 3):
        for name, stride in ((f"layer{stage}.0", min(stage, 2)), (f"layer{stage}.1", 1)):
            strides, y = [1, stride, 1] if f"{name}.conv3.weight" in stored else [stride, 1], x
            for number, step in enumerate(strides, start=1):
                y = layer(y if number == 1 else y.clip(0), f"{name}.conv{number}", f"{name}.bn{number}", step)
            if f"{name}.downsample.0.weight" in stored:
                x = layer(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
            x = (x + y).clip(0)
        yield x


@pytest.mark.parametrize("kind", ["basic", "bottleneck", pytest.param("timm/resnet18.a1_in1k", marks=pytest.mark.slow)])
def test_the_features_are_the_resnets_stages_mixed_from_the_top_down(kind, tmp_path):
    backbone = kind if "/" in kind else str(write_resnet(tmp_path / "net.safetensors", kind == "bottleneck"))
    images = np.random.default_rng(0).uniform(-1, 1, (2, 32, 48, 3)).astype(np.float32)
    with skipped_if_offline():
        stages = stages_as_pytorch_has_them(load_file(resnet.locate(backbone)), images)
    expected = [x @ projected._mixing(index, x.shape[-1], 8).kernel[0, 0] for index, x in enumerate(stages)]
    for index in (1, 0):
        expected[index] += expected[index + 1].repeat(2, axis=1).repeat(2, axis=2)
    features = nn.ProjectedFeatures(backbone, width=8)
    for cpu_forms in (False, True):
        with in_pass(2, cpu_forms=cpu_forms):
            for found, right in zip(features(images), expected, strict=True):
                np.testing.assert_allclose(found, right, atol=1e-4 * np.abs(right).max())
    np.testing.assert_allclose(features(images[..., :1])[0], features(images[..., [0, 0, 0]])[0], atol=1e-5)


def test_what_is_no_resnet_is_refused(tmp_path):
    (tmp_path / "text.safetensors").write_text("no")
    for backbone, message in (
        (tmp_path / "text.safetensors", "not a ResNet"),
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
    assert f"--revision {resnet.REVISIONS['timm/resnet18.a1_in1k']}" in text and "--backbone FILE" in text
    assert not (tmp_path / "run").exists()
