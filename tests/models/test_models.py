"""Each model against its paper's facts, and its losses against gradients worked out separately."""

import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    MODELS,
    TINY,
    in_pass,
    iterations,
    job_for,
    model_of,
    settings_of,
    slots,
    take_steps,
    tensors,
    write_images,
)

import gan_dist
from gan_dist.job.callbacks.previews import fixed_reals
from gan_dist.nn.losses import LOSSES
from gan_dist.protocol import registry
from gan_dist.protocol.building import build_model
from gan_dist.protocol.variables import read

pytestmark = pytest.mark.usefixtures("no_report")


def built(name, **given):
    model = registry.find(name)
    return build_model(model, model.complete(settings_of(name, **given), 0), 0)


@pytest.mark.parametrize(
    ("name", "preset", "counts"),
    [
        ("dcgan", "mnist", [2_330_944, 212_865]),
        ("pix2pix", "paper", [54_423_811, 2_770_497]),
        ("cyclegan", "paper", [11_378_179] * 2 + [2_764_737] * 2),
        ("cyclegan", "tensorlayer", [2_855_811] * 2 + [2_766_529] * 2),
    ],
)
def test_parameter_counts(name, preset, counts):
    assert [network.count_params() for network in built(name, preset=preset).networks.values()] == counts


@pytest.mark.parametrize(
    ("name", "given", "size"),
    [
        ("dcgan", dict(preset="celeba"), 80),
        ("dcgan", dict(preset="radford"), 64),
        *(("dcgan", dict(image_size=size, channels=3, width=2), size) for size in (16, 17, 50, 255, 256)),
        ("biggan", dict(image_size=512, channels=3, width=1), 512),
        ("style-alae", dict(preset="base", channels=3), 4),
    ],
)
def test_generators_reach_their_size(name, given, size):
    model = built(name, **given)
    assert model.generate(model.seeded_latents([0]), None).shape == (1, size, size, 3)


def test_default_cyclegan_has_the_papers_widths_and_training_at_256():
    default, paper = (
        built("cyclegan", image_size=256, channels=3, preset=name).settings for name in ("default", "paper")
    )
    assert {name for name, value in vars(default).items() if value != getattr(paper, name)} <= {
        "preset", "steps", "epochs", "ema_half_life", "design", "flip",
    }  # fmt: skip
    assert default.design == "smooth"


BOTH = {"generator": 2, "discriminator": 2}
PLAIN_LOSSES = ("gan", "lsgan", "hinge", "wgan")
"""These add nothing to the graph that other tests do not compile."""
CASES = [
    *(("dcgan", dict(loss=loss), BOTH) for loss in LOSSES),
    ("biggan", dict(loss="wgan-gp"), BOTH),  # a second derivative through its layers; its own loss is below
    *(
        (model, dict(n_critic=3, r1=1, r2=1, lazy_every=2, clip_norm=1), BOTH | {"discriminator": 7})
        for model in ("dcgan", "biggan")
    ),
    ("dcgan", dict(updates="alternating", loss="rpgan", spectral_norm=True, design="celeba"), BOTH),
    ("cyclegan", {}, {"generators": 2, "discriminators": 2}),
    ("style-alae", {}, {"critic": 4, "artist": 4}),
]


@pytest.mark.slow
@pytest.mark.parametrize(("model", "options", "updates"), CASES, ids=lambda value: str(value)[:40])
def test_every_model_and_loss_takes_steps(model, options, updates):
    job = job_for(**MODELS[model], **options, eager=model == "biggan" or options.get("loss") in PLAIN_LOSSES)
    before = read(job.state.weights)
    assert all(outcome.finite for report in take_steps(job, 2) for outcome in report.outcomes)
    assert iterations(job) == updates
    moved = {
        name.split("/")[1]
        for name, v in job.state.weights.items()
        if v.trainable and not np.array_equal(v, before[name])
    }
    assert moved == set(job.state.model.networks)


def test_three_critic_updates_see_three_real_batches():
    seen = []

    class Spy(registry.find("dcgan")):
        def _d_losses(self, batch):
            seen.extend(batch.images.numpy())
            return super()._d_losses(batch)

    job = job_for(Spy, **TINY, n_critic=3, eager=True)
    seen.clear()
    take_steps(job, 1)
    assert len(seen) == len(np.unique(seen, axis=0)) == 3 * 8


def test_clipping_bounds_the_global_norm():
    job = job_for(**TINY, clip_norm=1e-3, beta1=0)
    take_steps(job, 1)
    assert float(tf.linalg.global_norm(list(slots(job, optimizer="discriminator").values()))) == pytest.approx(
        1e-3, rel=1e-3
    )


@pytest.mark.slow
def test_each_cyclegan_loss_trains_only_its_own_networks():
    job = job_for(**MODELS["cyclegan"] | dict(identity_weight=5), beta1=0, jitter=1, flip=False, eager=True)
    a2b, b2a, critic_a, critic_b = job.state.model.networks.values()
    a, b = (tf.constant(images / 127.5 - 1, tf.float32) for images in job.feed.read(0)[0].images)
    mean = tf.reduce_mean
    with tf.GradientTape(persistent=True) as tape:
        fake_b, fake_a = a2b(a), b2a(b)
        g = mean((critic_b(fake_b) - 1) ** 2) + mean((critic_a(fake_a) - 1) ** 2)
        g += 10 * (mean(abs(b2a(fake_b) - a)) + mean(abs(a2b(fake_a) - b)))
        g += 5 * (mean(abs(a2b(b) - b)) + mean(abs(b2a(a) - a)))
        d = (
            sum(
                mean((judge(x) - 1) ** 2) + mean(judge(y) ** 2)
                for judge, x, y in ((critic_a, a, fake_a), (critic_b, b, fake_b))
            )
            / 2
        )
        both = g + d
    expected = {}
    for optimizer, loss in (("generators", g), ("discriminators", d)):
        variables = list(job.state.trained[optimizer].values())
        expected[optimizer] = [np.concatenate([np.ravel(x) for x in tape.gradient(y, variables)]) for y in (loss, both)]
    take_steps(job, 1)
    for optimizer, (own, summed) in expected.items():
        found = np.concatenate([value.ravel() for value in slots(job, optimizer=optimizer).values()])
        assert np.linalg.norm(found - own) < 1e-4 * np.linalg.norm(own) < np.linalg.norm(found - summed) / 5


@pytest.mark.slow
def test_cyclegan_rate_decays_and_a_resume_keeps_to_it(tmp_path):
    def rates(step):
        return [float(value) for name, value in tensors(tmp_path, step).items() if name.endswith("learning_rate")]

    options = MODELS["cyclegan"] | dict(lr=0.01, checkpoint_every=1, keep_checkpoints=20, sample_every=0, out=tmp_path)
    options |= dict(batch_size=1, eager=True)
    gan_dist.fit(**options, steps=10, stop_at=7)
    gan_dist.fit(**options, steps=13)  # the last 3 steps become 6
    for step, factor in {1: 1, 6: 1, 7: 0.8, 8: 0.6, 9: 0.5, 13: 0.1}.items():
        assert rates(step) == pytest.approx([0.01 * factor] * 2)


def test_cyclegan_finds_its_folders(tmp_path, refused):
    import shutil

    names = ["TrainA/1.png", "TrainA/2.png", "TrainA/3.png", "trainb/1.png", "testA/1.png", "testA/2.png"]
    data = write_images(tmp_path / "wrap" / "set", names)
    options = MODELS["cyclegan"] | dict(epochs=4)
    separate = dict(data_a=data / "TrainA", data_b=data / "trainb")
    for given in (
        separate,
        dict(data=data),
        dict(data=shutil.make_archive(tmp_path / "set", "zip", tmp_path / "wrap")),
    ):
        job = job_for(**options, **given)
        assert [len(dataset) for dataset in job.feed.datasets] == [3, 1] and job.settings.steps == 3
    assert [len(x) for x in fixed_reals(job)[0]] == [
        2,
        1,
    ]
    assert "no folder trainA" in refused(
        "train", "--model", "cyclegan", "--data", data / "testA", "--out", tmp_path / "run"
    )


@pytest.mark.slow
def test_style_alae_grows_with_fresh_optimizers_and_the_right_networks():
    job = job_for(**MODELS["style-alae"], design="separate", steps=8, eager=True)
    counts = [(take_steps(job, 1), job.state.stage, iterations(job)["critic"])[1:] for _ in range(8)]
    assert counts == [(0, 1), (0, 2), (1, 1), (1, 2), (2, 1), (2, 2), (2, 3), (2, 4)]
    for optimizer, networks in dict(
        critic="encoder discriminator", artist="mapping generator", autoencoder="generator encoder"
    ).items():
        assert {name.split("/")[0] for name, g in slots(job, optimizer=optimizer).items() if g.any()} == set(
            networks.split()
        )


def test_the_latent_loss_of_style_alae_shares_the_optimizers_and_reaches_the_mapping():
    job = job_for(**MODELS["style-alae"], steps=8, eager=True)
    take_steps(job, 1)
    model = job.state.model
    assert iterations(job) == {"critic": 2, "artist": 2}
    with in_pass(2), tf.GradientTape() as tape:
        loss = model.autoencoder_losses(0, gan_dist.Batch((), None, 0.0))["latent"]
    gradients = tape.gradient(loss, {name: network.trainable_weights for name, network in model.networks.items()})
    reached = {name for name, own in gradients.items() if any(x is not None and np.any(x) for x in own)}
    assert reached == {"mapping", "generator", "encoder"}


@pytest.mark.slow
def test_fine_tuning_keeps_the_growth(tmp_path):
    from helpers import ROOT

    options = MODELS["style-alae"] | dict(width=2, most_width=2, steps=0, out=tmp_path)
    origin = ROOT / "tests/fixtures/format-1/style-alae"
    assert model_of(gan_dist.fit(**options, init_from=origin)).grown == model_of(origin).grown != (0, None)


def test_a_fade_starts_at_the_level_below_and_ends_at_its_own():
    model = built("style-alae", image_size=8, channels=1, width=4, latent_size=8)
    w, images = [model.seeded_latents(range(2))] * 2, tf.random.stateless_uniform([2, 8, 8, 1], [0, 0])
    np.testing.assert_allclose(model.draw(w, 1, 0.0)[:, ::2, ::2], model.draw(w, 0, None), atol=1e-5)
    np.testing.assert_allclose(model.draw(w, 1, 1.0), model.draw(w, 1, None), atol=1e-5)
    for fade, level in ((0.0, 0), (1.0, 1)):
        faded, plain = ((model.at_level(images, *growth), *growth) for growth in ((1, fade), (level, None)))
        np.testing.assert_allclose(model.encode(*faded), model.encode(*plain), atol=1e-4)


def test_biggan_truncates_z_and_needs_labels_to_be_conditional(tmp_path, refused):
    model = built("biggan", image_size=32, channels=1, width=2)
    with in_pass(64):
        assert 1.9 < np.abs(model.latents()).max() <= 2 and np.abs(model.seeded_latents(range(64))).max() <= 2
    data = write_images(tmp_path / "data", ["a.png"])
    assert "needs labels" in refused(
        "train", "--model", "biggan", "--conditional", "--data", data, "--out", tmp_path / "run"
    )


@pytest.mark.parametrize(("preset", "checkered"), [("default", False), ("radford", True)])
def test_a_new_dcgan_for_photos_does_not_start_from_a_checkerboard(preset, checkered):
    model = built("dcgan", preset=preset, image_size=64, channels=3, width=4)
    with in_pass(8, 8):
        images = model.generate(model.latents(), None).numpy()
    phases = images.reshape(8, 32, 2, 32, 2, 3).mean(axis=(0, 1, 3))
    assert (phases.std(axis=(0, 1)).mean() > 0.05 * images.std()) == checkered
