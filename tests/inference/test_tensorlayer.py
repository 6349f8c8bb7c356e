"""Against the real tensorlayer package."""

import inspect
import sys
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
import tensorflow as tf
from helpers import model_of, noise, tensors, write_images

import gan_dist
from gan_dist.data.images.coding import from_pixels

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_report")]
IMAGE = from_pixels(noise(0, 1, 32, 32, 3))


@pytest.fixture(scope="module", autouse=True)
def short_stack():
    """Each TensorLayer layer looks up the source of the whole stack, to read its caller's arguments."""

    def stack():
        frame, frames = sys._getframe(1), []
        while frame:
            frame, frames = frame.f_back, [*frames, (frame,)]
        return frames

    from tensorlayer.layers import core

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(core, "inspect", SimpleNamespace(**vars(inspect) | {"stack": stack}))
        yield


@pytest.fixture(scope="module", autouse=True)
def two_at_a_time():
    """On AVX2, TensorFlow's own convolution is hundreds of times slower for one image than for two."""
    from tensorlayer.layers import Conv2d

    plain = Conv2d.forward
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Conv2d, "forward", lambda self, x: plain(self, tf.concat([x, x], axis=0))[:1])
        yield


def network(kind, width=32, blocks=9):
    import tensorlayer as tl
    from tensorlayer.layers import Conv2d, DeConv2d, Elementwise, InstanceNorm

    def leaky(x):
        return tf.nn.leaky_relu(x, 0.2)

    x = inputs = tl.layers.Input((1, 32, 32, 3))
    if kind == "D":
        x = Conv2d(64, (4, 4), (2, 2), act=leaky)(x)
        for filters, stride in ((128, 2), (256, 2), (512, 1)):
            x = InstanceNorm(act=leaky)(Conv2d(filters, (4, 4), (stride, stride))(x))
        x = Conv2d(1, (4, 4), padding="VALID")(x)
    else:
        for factor, size, stride in ((1, 7, 1), (2, 3, 2), (4, 3, 2)):
            x = InstanceNorm(act=tf.nn.relu)(Conv2d(factor * width, (size, size), (stride, stride))(x))
        for _ in range(blocks):
            y = InstanceNorm(act=tf.nn.relu)(Conv2d(4 * width, (3, 3))(x))
            x = Elementwise(tf.add)([x, InstanceNorm()(Conv2d(4 * width, (3, 3))(y))])
        for factor in (2, 1):
            x = InstanceNorm(act=tf.nn.relu)(DeConv2d(factor * width, (3, 3), (2, 2))(x))
        x = Conv2d(3, (7, 7), act=tf.nn.tanh)(x)
    model = tl.models.Model(inputs=inputs, outputs=x)
    model.eval()
    random = np.random.default_rng(len(model.name) + int(model.name.rpartition("_")[2].replace("model", "0")))
    for weight in model.all_weights:  # zeros and ones would hide a mix-up
        weight.assign(weight + random.normal(0, 0.01, weight.shape).astype(np.float32))
    return model


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    networks = {name: network(name[0]) for name in ("Gab", "Gba", "Da", "Db")}
    for name, model in networks.items():
        model.save_weights(str(folder / f"{name}.h5"))
    return folder, networks


def test_weights_come_in_train_on_and_go_back(saved, tmp_path, command):
    folder, networks = saved
    assert command("import-tensorlayer", folder, "--out", tmp_path / "run")[0] == 0
    run = gan_dist.load(tmp_path / "run")
    for ours, theirs in (("a2b", "Gab"), ("b2a", "Gba")):
        np.testing.assert_allclose(run.networks[ours](IMAGE), networks[theirs](IMAGE), atol=1e-4)
    assert run.translate(noise(0, 9, 11, 3)).shape == (9, 11, 3)

    before, data = (
        tensors(tmp_path / "run"),
        write_images(tmp_path / "data", ["trainA/a.png", "trainB/b.png"], (36, 36)),
    )
    one_step = dict(image_size=32, batch_size=1, steps=1, precision="float32", eager=True, sample_every=0)
    gan_dist.fit(out=tmp_path / "run", data=data, **one_step)
    after = tensors(tmp_path / "run")
    assert all(
        0 < np.abs(after[name] - before[name]).max() < 3e-4
        for name in ("network/a2b/last/kernel", "network/critic_b/down1/kernel")
    )

    assert command("export", tmp_path / "run", "--format", "tensorlayer", "--out", tmp_path / "back")[0] == 0
    run = gan_dist.load(tmp_path / "run")
    critic = model_of(tmp_path / "run").networks["critic_a"]
    critic.set_weights(
        [after[f"network/critic_a/{layer.name}/{v.name}"] for layer in critic.layers for v in layer.weights]
    )
    for ours, name in ((run.networks["b2a"], "Gba"), (critic, "Da")):
        theirs = network(name[0])
        with h5py.File(tmp_path / f"back/{name}.h5") as file:
            groups = [file[group] for group in file.attrs["layer_names"]]
            for layer, group in zip(theirs.all_layers, groups, strict=True):
                for weight, array in zip(layer.all_weights or [], group.attrs["weight_names"], strict=True):
                    weight.assign(group[array][...])
        np.testing.assert_allclose(ours(IMAGE), theirs(IMAGE), atol=1e-4)


def test_generators_alone_of_another_width_are_enough(tmp_path, command):
    model = network("G", width=64)
    for name in ("Gab.h5", "Gba.h5"):
        model.save_weights(str(tmp_path / name))
    assert command("import-tensorlayer", tmp_path, "--out", tmp_path / "run")[0] == 0
    np.testing.assert_allclose(gan_dist.load(tmp_path / "run").networks["a2b"](IMAGE), model(IMAGE), atol=1e-4)


def test_another_architecture_is_refused_with_its_first_misfit(saved, tmp_path, refused):
    words = ["import-tensorlayer", tmp_path, "--out", tmp_path / "run"]
    assert "Gab.h5 does not exist" in refused(*words)
    (tmp_path / "Gab.h5").symlink_to(saved[0] / "Gab.h5")
    (tmp_path / "Gba.h5").write_text("not HDF5")
    assert "not a whole TensorLayer" in refused(*words)
    network("G", blocks=6).save_weights(str(tmp_path / "Gba.h5"))
    text = refused(*words)
    assert "Gba.h5 is of another architecture" in text and "block6a" in text and not (tmp_path / "run").exists()
