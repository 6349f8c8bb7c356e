"""The class token of DINOv2-small (Oquab et al., 2023), from Meta's weights on Hugging Face."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import tensorflow as tf

from gan_dist.hub import fetch_weights, read_weights

REPOSITORY = "facebook/dinov2-small"
REVISION = "ed25f3a31f01632728cabb09d1542f84ab7b0056"
SIZE = 224
PATCH, _WIDTH, _HEADS, _DEPTH = 14, 384, 6, 12
_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def download() -> Path:
    return fetch_weights(REPOSITORY, REVISION, "copy Hugging Face's cache here, or use --features builtin")


def network(path: Path, size: int = SIZE) -> Callable[[tf.Tensor], tf.Tensor]:
    stored = read_weights(path)
    side = size // PATCH
    positions = stored["embeddings.position_embeddings"][0]
    grid = positions[1:].reshape(round((len(positions) - 1) ** 0.5), -1, _WIDTH)
    resize = _bicubic(len(grid), side)
    stored["positions"] = (
        np.einsum("ai,bj,ijc->abc", resize, resize, grid, optimize=True).reshape(-1, _WIDTH).astype(np.float32)
    )
    stored["first"] = stored["embeddings.cls_token"] + positions[0]
    weights = {name: tf.Variable(value, trainable=False) for name, value in stored.items()}

    def dense(x: tf.Tensor, name: str) -> tf.Tensor:
        return tf.matmul(x, weights[f"{name}.weight"], transpose_b=True) + weights[f"{name}.bias"]

    def norm(x: tf.Tensor, name: str) -> tf.Tensor:
        mean, variance = tf.nn.moments(x, [-1], keepdims=True)
        return (x - mean) * tf.math.rsqrt(variance + 1e-6) * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def attend(x: tf.Tensor, name: str) -> tf.Tensor:
        query, key, value = (
            tf.reshape(dense(x, f"{name}.attention.{role}"), [-1, side**2 + 1, _HEADS, _WIDTH // _HEADS])
            for role in ("query", "key", "value")
        )
        attention = tf.nn.softmax(tf.einsum("nqhc,nkhc->nhqk", query / (_WIDTH // _HEADS) ** 0.5, key))
        return dense(tf.reshape(tf.einsum("nhqk,nkhc->nqhc", attention, value), [-1, _WIDTH]), f"{name}.output.dense")

    def features(images: tf.Tensor) -> tf.Tensor:
        projection = "embeddings.patch_embeddings.projection"
        x = ((images + 1) / 2 - _MEAN) / _DEVIATION
        x = tf.nn.conv2d(x, tf.transpose(weights[f"{projection}.weight"], [2, 3, 1, 0]), PATCH, "VALID")
        x = tf.reshape(x, [-1, side**2, _WIDTH]) + weights[f"{projection}.bias"] + weights["positions"]
        x = tf.reshape(tf.concat([tf.repeat(weights["first"], images.shape[0], axis=0), x], axis=1), [-1, _WIDTH])
        for block in (f"encoder.layer.{index}" for index in range(_DEPTH)):
            x += attend(norm(x, f"{block}.norm1"), f"{block}.attention") * weights[f"{block}.layer_scale1.lambda1"]
            hidden = tf.nn.gelu(dense(norm(x, f"{block}.norm2"), f"{block}.mlp.fc1"))
            x += dense(hidden, f"{block}.mlp.fc2") * weights[f"{block}.layer_scale2.lambda1"]
        return norm(x[:: side**2 + 1], "layernorm")

    return features


def _bicubic(old: int, new: int) -> np.ndarray:
    """The matrix [new, old] of PyTorch's bicubic resizing, whose parameter of -0.75 is not TensorFlow's."""
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    taps = np.floor(centres)[:, None].astype(int) + np.arange(-1, 3)
    d, a = np.abs(taps - centres[:, None]), -0.75
    values = np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4))
    matrix = np.zeros((new, old))
    np.add.at(matrix, (np.arange(new)[:, None], taps.clip(0, old - 1)), values)
    return matrix
