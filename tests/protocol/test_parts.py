"""What upscalers, autoencoders and one-way translators need of the protocol."""

import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf
from helpers import MODELS, PROGRAMS, iterations, job_for, metrics, noise, take_steps, write_images
from PIL import Image
from programs.autoencoder import Autoencoder

import gan_dist
from gan_dist import Phase, nn
from gan_dist.models.cyclegan import CycleGAN

pytestmark = pytest.mark.as_shipped


def test_a_late_phase_leaves_its_network_alone_until_it_starts():
    job = job_for(Autoencoder, d_start=2, eager=True)
    take_steps(job, 2)
    assert iterations(job) == {"autoencoder": 2, "discriminator": 0}
    take_steps(job, 3)
    assert iterations(job) == {"autoencoder": 5, "discriminator": 3}


def test_a_step_without_a_phase_is_refused():
    class Gap(Autoencoder):
        def phases(self, stage):
            return [Phase(self.l1_alone, {"l1": "autoencoder"}, **span) for span in (dict(stop=2), dict(start=3))]

    with pytest.raises(gan_dist.UsageError, match="a phase that runs every step"):
        take_steps(job_for(Gap, eager=True), 1)


@pytest.mark.parametrize("more", [dict(), dict(micro_batch=4), dict(noise_scale=True)])
def test_a_gradient_norm_is_that_of_the_whole_batch(more):
    class Linear(Autoencoder):
        def measure(self, batch):
            """The gradient for the kernel's first element is the mean brightness."""
            first = tf.reshape(self._last.kernel, [-1])[0]
            self.state["l1"].measure(first * batch.images, self._last.kernel)
            return {}

    job = job_for(Linear, d_start=0, eager=True, **more)
    pixels = job.feed.read(0)[0].images[0]
    take_steps(job, 1)
    assert float(job.state.model.state["l1"].norm()) == pytest.approx(abs((pixels / 127.5 - 1).mean()), rel=1e-5)


def test_an_autoencoder_gets_samples_scores_and_held_out_losses(tmp_path):
    held_out = write_images(tmp_path / "test", [f"{row}.png" for row in range(4)])
    scored = dict(eval_every=5, eval_count=8, test_data=held_out, log_every=1)
    run = gan_dist.fit(PROGRAMS / "autoencoder.py", **scored, out=tmp_path / "run")
    lines = metrics(run)
    for name in ("loss/d", "test_loss/d", "weight"):
        assert [name in line for line in lines] == [False, False, True, True, True]
    assert lines[-1]["eval/builtin/fd"] > 0 and lines[-1]["weight"] > 0
    width, height = Image.open(run / "samples/step-00000005.png").size
    assert round(8 * height / width) == 2


def test_a_contrastive_translator_trains_whatever_the_workers(tmp_path):
    """Under --bitwise, a model whose losses depend on the division of the batch is refused."""
    run = gan_dist.fit(PROGRAMS / "contrastive.py", bitwise=True, eval_every=2, eval_count=8, out=tmp_path / "run")
    assert all(metrics(run)[-1][name] > 0 for name in ("loss/nce", "loss/d", "eval/builtin/fd"))
    assert gan_dist.load(run).translate(noise(0, 10, 12, 1)).shape == (10, 12, 1)


def test_an_upscaler_has_a_pixel_stage_and_then_a_perceptual_one(tmp_path):
    kernel = np.random.default_rng(0).normal(size=(4, 3, 3, 3)).astype(np.float32)
    safetensors.numpy.save_file(
        {"features.0.weight": kernel, "features.0.bias": kernel[:, 0, 0, 0] * 0}, tmp_path / "v"
    )
    data = write_images(tmp_path / "data", [f"{row}.png" for row in range(4)])
    settings = dict(data_a=data, data_b=data, vgg=tmp_path / "v", log_every=1, eval_every=2, bitwise=True)
    run = gan_dist.fit(PROGRAMS / "upscaler.py", **settings, out=tmp_path / "run")
    assert [{"loss/perceptual", "loss/d", "eval/pairs/psnr"} <= line.keys() for line in metrics(run)] == [False, True]
    assert gan_dist.load(run).translate(noise(0, 10, 12, 3)).shape == (20, 24, 3)


def test_a_domain_that_the_sample_lacks_is_refused():
    class Misspelt(CycleGAN):
        domains = {"a": "Sandal", "b": "sneaker"}

    with pytest.raises(gan_dist.UsageError, match="sandal"):
        job_for(Misspelt)


class OneWay(CycleGAN):
    directions = ("a2b",)
    preview = gan_dist.Model.preview


def test_a_model_translates_only_in_the_directions_that_it_declares(tmp_path):
    settings = MODELS["cyclegan"] | dict(model=OneWay, steps=0, eager=True, out=tmp_path / "run")
    run = gan_dist.load(gan_dist.fit(**settings), model=OneWay)
    image = noise(0, 16, 16, 1)
    assert run.translate(image).shape == image.shape
    with pytest.raises(gan_dist.UsageError, match="only from A to B"):
        run.translate(image, "b2a")


def test_a_translator_of_one_domain_is_scored(tmp_path):
    class Restorer(Autoencoder):
        abilities = ("translate",)

        def translate(self, images, direction):
            return images

    folder = gan_dist.fit(Restorer, steps=0, eager=True, out=tmp_path / "run")
    assert gan_dist.load(folder, model=Restorer).evaluate(count=24)["fd"] == pytest.approx(0, abs=1e-3)


def test_vgg_features_follow_torchvisions_numbering(tmp_path):
    random = np.random.default_rng(0)
    shapes = {"features.0.weight": (4, 3, 3, 3), "features.0.bias": (4,)}
    shapes |= {"features.3.weight": (5, 4, 3, 3), "features.3.bias": (5,)}
    stored = {name: random.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    safetensors.numpy.save_file(stored, path := tmp_path / "vgg.safetensors")

    def convolved(x, layer):
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(1, 1), (1, 1), (0, 0)]), (3, 3), (0, 1))
        return np.einsum("yxiab,oiab->yxo", windows, stored[f"{layer}.weight"]) + stored[f"{layer}.bias"]

    image = random.uniform(-1, 1, (6, 6, 3)).astype(np.float32)
    first = convolved(((image + 1) / 2 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225], "features.0").clip(0)
    second = convolved(first.reshape(3, 2, 3, 2, 4).max(axis=(1, 3)), "features.3")
    for found, right in zip(nn.VGGFeatures(str(path), layers=(1, 3))(image[None]), (first, second), strict=True):
        np.testing.assert_allclose(found[0], right, atol=1e-3)
    assert nn.pretrained_weights(str(path)).keys() == stored.keys()
    with pytest.raises(gan_dist.UsageError, match="0 to 5, not 6"):
        nn.VGGFeatures(str(path), layers=[6])
    with pytest.raises(gan_dist.UsageError, match="not a ResNet"):
        nn.ResNetFeatures(str(path))
