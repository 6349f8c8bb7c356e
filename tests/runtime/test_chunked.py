"""Networks outside the step: any number of images, in bounded memory, and the same in any chunk."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import MODELS, ROOT, TINY, job_for, model_of
from PIL import Image

import gan_dist
from gan_dist.inference.compiled import CompiledModel
from gan_dist.inference.tiles import Translator
from gan_dist.output import pictures
from gan_dist.protocol import registry
from gan_dist.protocol.model import seeded_labels
from gan_dist.runtime import chunked, hardware
from gan_dist.runtime.chunked import Chunked
from gan_dist.runtime.footprint import footprint

RELEASE = ROOT / "tests/fixtures/release-4"
ROW = np.zeros((1, 1), np.float32)


def graph_of(function, *shapes):
    return tf.function(function, autograph=False).get_concrete_function(*map(tf.TensorSpec, shapes)).graph


def widening(elements):
    return lambda x: tf.reduce_sum(tf.tile(x, [1, elements]), axis=1)


def test_a_footprint_is_what_is_alive_at_once():
    def chain(x):
        unused = tf.tile(x, [100])  # noqa: F841
        return tf.sin(tf.reshape(tf.cos(tf.exp(x)), [10, -1]))

    def skip(x):
        return tf.sin(tf.cos(kept := tf.exp(x))) + kept

    assert footprint(graph_of(chain, [1000])) == (8000, 1000)
    assert footprint(graph_of(skip, [1000])).peak == 12000
    inner = tf.function(skip, autograph=False)
    assert footprint(graph_of(lambda x: inner(-x), [1000])).peak == 16000
    kernel = tf.Variable(tf.zeros([1000, 1000]))
    scaled = graph_of(lambda x: x @ (2 * kernel), [1, 1000])
    assert footprint(scaled).peak > 4e6 and footprint(scaled, only_activations=True).peak == 4000


@pytest.mark.parametrize("count", [1, 5, 32, 70])
def test_any_number_of_pictures_takes_one_trace(count):
    traced = []
    function = Chunked(lambda x, y, gain: traced.append(x.shape) or {"sum": gain * (x + y[0]), "y": y[0]})
    x = np.arange(2 * count, dtype=np.float32).reshape(count, 2)
    for gain in np.float32([2, 3]):
        found = function(x, [x[::-1]], shared=(gain,))
        np.testing.assert_array_equal(found["sum"], gain * (x + x[::-1]))
        np.testing.assert_array_equal(found["y"], x[::-1])
    assert traced == [(32, 2)]


@pytest.mark.cpu
def test_a_chunk_follows_the_network_and_the_memory(monkeypatch):
    assert [Chunked(widening(elements)).size(ROW) for elements in (10, 2**20 + 1, 2**27)] == [32, 8, 1]
    assert Chunked(widening(2**27), unit=3).size(ROW) == 3
    monkeypatch.setattr(hardware, "memory", lambda: 2**30)
    assert Chunked(widening(2**20 + 1)).size(ROW) == 2


def test_no_tensor_has_2_to_the_31_elements_however_large_the_gpu(monkeypatch):
    monkeypatch.setattr(chunked, "on_gpu", lambda: True)
    monkeypatch.setattr(chunked, "gpu_memory", lambda: 2**50)
    assert Chunked(widening(2**27)).size(ROW) == 8
    with pytest.raises(gan_dist.UsageError, match=r"2\^31"):
        Chunked(lambda x: tf.reduce_sum(tf.tile(x[:, None], [1, 2**16, 2**15]), axis=1)).size(ROW)


def test_tiles_shrink_to_fit(monkeypatch):
    translator = Translator(model_of(RELEASE / "cyclegan/run"), "a2b")
    monkeypatch.setattr(hardware, "memory", lambda: 2**25)
    shapes, plain = [], translator._apply
    monkeypatch.setattr(translator, "_apply", lambda levels, known: shapes.append(levels.shape) or plain(levels, known))
    assert translator(np.zeros((600, 600, 1), np.uint8)).shape == (600, 600, 1)
    assert max(np.prod(shape) for shape in shapes) < 600**2 * 0.6


@pytest.mark.cpu
def test_on_avx2_a_stock_convolution_never_gets_one_image_alone(monkeypatch):
    monkeypatch.setattr(hardware, "has_only_avx2", lambda: True)
    image, layer = np.zeros((1, 4, 4, 3), np.float32), keras.layers.Conv2D(2, 3)
    layer(image)
    assert [Chunked(function, pixels=10**6).size(image) for function in (layer, tf.exp)] == [2, 1]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dcgan", "biggan", "projected", "r3gan", "style-alae", "stylegan2"])
def test_a_picture_does_not_depend_on_its_chunk(name):
    compiled = CompiledModel(model := model_of(RELEASE / name / "run"))
    z, labels = model.seeded_latents(range(37)), seeded_labels(model, range(37))
    together = compiled.generate(z, labels)
    np.testing.assert_allclose(
        together[[0, 36]], [model.generate(z[n : n + 1], labels[n : n + 1])[0] for n in (0, 36)], atol=2e-5
    )
    np.testing.assert_allclose(compiled.generate(z[5:], labels[5:]), together[5:], atol=2e-5)


def test_conditions_loops_and_python_run_in_a_chunk():
    def function(x):
        x = tf.cond(tf.reduce_sum(x) > 0, lambda: 2 * x, lambda: -x)
        x = tf.map_fn(tf.function(lambda row: row + 1, jit_compile=True, autograph=False), x)
        return tf.numpy_function(np.square, [x], tf.float32)

    np.testing.assert_array_equal(Chunked(function)(np.float32([[1], [2]])), [[9], [25]])


def test_a_preview_may_call_its_own_methods_in_any_way():
    class Odd(registry.find("dcgan")):
        def generate(self, z, labels, gain=1.0):
            return gain * super().generate(z, labels)

        def preview(self, reals):
            z = self.seeded_latents(range(2))
            gains = (2, tf.constant(2.0))
            return [2 * self.generate(z, None), *(self.generate(z, labels=[0, 0], gain=gain) for gain in gains)]

    first, *others = CompiledModel(job_for(Odd, **TINY, model="class:Odd").state.model).preview([])
    np.testing.assert_allclose(others, [first, first], atol=1e-6)


def test_a_model_is_traced_again_only_if_it_reads_its_progress():
    for name, again in (("style-alae", True), ("dcgan", False)):
        compiled = CompiledModel(model := model_of(RELEASE / name / "run"))
        z, labels = model.seeded_latents([0]), seeded_labels(model, [0])
        compiled.generate(z, labels)
        before = compiled.chunked(model.generate)
        compiled.move_to(0.1)
        assert (compiled.chunked(model.generate) is not before) == again
        np.testing.assert_allclose(compiled.generate(z, labels), model.generate(z, labels), atol=2e-5)


def test_a_users_preview_runs_in_chunks_too(tmp_path):
    seen = []

    class Many(registry.find("dcgan")):
        def generate(self, z, labels):
            seen.append((z.shape[0], tf.executing_eagerly()))
            return super().generate(z, labels)

        def preview(self, reals):
            return tf.split(self.generate(self.seeded_latents(range(100)), tf.zeros(100, tf.int32)), 10)

    run = gan_dist.fit(Many, **TINY, steps=0, eager=True, out=tmp_path)
    assert Image.open(run / "samples/step-00000000.png").size == (502, 502) and set(seen) == {(32, False)}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "cells"), [("stylegan2", (4, 4)), ("cyclegan", (4, 6))])
def test_a_large_grid_has_fewer_and_smaller_pictures(tmp_path, name, cells):
    thin = dict(width=1) if name == "cyclegan" else dict(most_width=1, conditional=False)
    run = gan_dist.fit(**MODELS[name] | thin | dict(image_size=1024, max_images=4, steps=0, out=tmp_path))
    side = 512 if name == "stylegan2" else 341
    assert Image.open(run / "samples/step-00000000.png").size == tuple(count * (side + 2) + 2 for count in cells)
    assert np.prod(cells) * side**2 <= pictures.MOST_SAMPLE_PIXELS
