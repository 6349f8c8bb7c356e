"""--model projected, on a narrow ResNet with random weights."""

import shutil

import numpy as np
import pytest
from helpers import (
    MODELS,
    differing,
    fit_on_ranks,
    flags,
    job_for,
    metrics,
    noise,
    settings_of,
    take_steps,
    tensors,
    write_images,
    write_resnet,
)

import gan_dist
from gan_dist.models.projected import ProjectedGAN
from gan_dist.protocol.invariance import find_faults
from gan_dist.protocol.variables import read

pytestmark = pytest.mark.usefixtures("no_report")
SMALL = dict(model="projected", image_size=32, width=1, d_width=2, latent_size=4, batch_size=4, group_size=2)
SMALL |= dict(max_images=40, precision="float32")
GROWING = SMALL | dict(image_size=96, base_size=48, d_size=64, max_images=8, log_every=1, sample_every=0)
GROWING |= dict(steps=2, batch_size=2, group_size=1, bitwise=True, eager=True)


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    return write_resnet(tmp_path_factory.mktemp("backbone") / "net.safetensors")


@pytest.fixture(scope="module")
def run(backbone, tmp_path_factory):
    """Grey images in ten classes."""
    return gan_dist.fit(**SMALL, backbone=backbone, bitwise=True, steps=3, out=tmp_path_factory.mktemp("run"))


@pytest.fixture(scope="module")
def on_two_ranks(backbone, tmp_path_factory):
    """One launch trains a plain run, and ends a growing one that a single process took as far as `early`."""
    root = tmp_path_factory.mktemp("ranks")
    shutil.copytree(gan_dist.fit(**GROWING, backbone=backbone, stop_at=1, out=root / "early"), root / "grown")
    plain = SMALL | dict(backbone=backbone, bitwise=True, steps=3, sample_every=0, out=root / "plain")
    fit_on_ranks(2, [plain, dict(eager=True, out=root / "grown")], root)
    return root


@pytest.mark.slow
@pytest.mark.cpu
def test_two_ranks_have_the_bits_of_one_and_go_on_with_a_moved_backbone(run, on_two_ranks, backbone, tmp_path):
    assert not differing(tensors(on_two_ranks / "plain"), tensors(run))
    moved = shutil.copy(backbone, tmp_path / "moved.safetensors")
    one_more = dict(steps=4, eager=True, sample_every=0)
    there = gan_dist.fit(**one_more, backbone=moved, out=on_two_ranks / "plain")
    assert not differing(tensors(there), tensors(gan_dist.fit(**one_more, out=shutil.copytree(run, tmp_path / "run"))))


@pytest.mark.slow
@pytest.mark.usefixtures("reloaded_here")
def test_the_backbone_is_neither_stored_nor_needed_afterwards(run, tmp_path, command, refused, monkeypatch):
    other = write_resnet(tmp_path / "other.safetensors", seed=1)
    assert "other frozen weights" in refused("train", "--backbone", other, "--steps", 4, "--out", run)
    assert {name.split("/")[1] for name in tensors(run, prefix="network")} == {"generator", "discriminator"}
    monkeypatch.delattr("gan_dist.nn.resnet.read")
    loaded = gan_dist.load(run)
    assert loaded.generate().shape == (1, 32, 32, 1)
    assert not np.array_equal(loaded.generate(label="bag"), loaded.generate(label="sandal"))
    for words in (
        ["export", "--out", tmp_path / "g.keras"],
        ["export", "--format=onnx", "--out", tmp_path / "g.onnx"],
        ["report"],
    ):
        status, text = command(words[0], run, *words[1:])
        assert status == 0, text


@pytest.mark.slow
def test_a_step_with_a_penalty_moves_every_weight(backbone):
    job = job_for(**SMALL | dict(image_size=48, channels=3, r1=1), backbone=backbone)
    before = read(job.state.weights)
    assert take_steps(job, 1)[0].outcomes[0].finite
    kernels = {name for name in before if name.endswith("kernel")}
    assert kernels <= set(differing(before, read(job.state.weights)))


@pytest.mark.parametrize("size", [80, *(pytest.param(size, marks=pytest.mark.slow) for size in (224, 256))])
def test_it_reaches_its_sizes_and_depends_on_no_worker(size, backbone):
    model = job_for(**SMALL | dict(image_size=size, max_images=2, conditional=False), backbone=backbone).state.model
    assert model.generate(model.seeded_latents([0]), None).shape == (1, size, size, 1)
    assert not find_faults(model)


@pytest.mark.slow
def test_fine_tuning_at_twice_the_size_keeps_the_coarse_layers(run, capfd):
    job = job_for(init_from=run, image_size=64, freeze_d=1, conditional=False, max_images=9)
    assert "generator/up4" in capfd.readouterr().out and job.state.held_weights
    np.testing.assert_array_equal(
        job.state.weights["network/generator/up3/kernel"], tensors(run)["network/generator/up3/kernel"]
    )


def test_the_plan_suggests_it_for_few_colour_photos(tmp_path, command, backbone):
    photos = write_images(tmp_path / "photos", ["a.png", "b.png"], (32, 32))
    np.save(tmp_path / "grey.npy", noise(0, 2, 32, 32))

    def suggested(**settings):
        status, text = command("train", *flags(**settings, dry_run=True, out=tmp_path / "run"))
        assert status == 0, text
        return "hint" in text and "--model projected" in text

    assert suggested(data=photos, model="dcgan") and not suggested(data=tmp_path / "grey.npy", model="dcgan")
    assert not suggested(data=photos, model="projected", backbone=backbone)


@pytest.mark.slow
def test_a_cyclegan_that_looks_through_a_backbone_trains_and_translates_without_it(tmp_path):
    backbone = write_resnet(tmp_path / "net.safetensors")
    settings = MODELS["cyclegan"] | dict(preset="photos", backbone=backbone, steps=2, eager=True, out=tmp_path / "run")
    run = gan_dist.fit(**settings)
    backbone.unlink()
    image = noise(0, 20, 24, 1)
    assert 0 < np.abs(gan_dist.load(run).translate(image).astype(int) - image).mean() < 20  # it adds to its input
    assert tensors(run)["optimizer/discriminators/critic_a/judge0/kernel/momentum"].any()


@pytest.mark.parametrize(
    ("given", "sides"),
    [
        (dict(image_size=112), [112] * 8),
        (dict(image_size=1024), [64] * 4 + [128, 256, 512, 1024]),
        (dict(image_size="320x160"), [80] * 4 + [160] * 4),
        (dict(image_size=512, init_from="any"), [128] * 4 + [256, 256, 512, 512]),
        (dict(image_size=512, grow_from=512), [512] * 8),
        (dict(image_size=256, base_size=256), [256] * 8),
    ],
)
def test_the_first_size_has_half_of_the_steps(given, sides):
    model = ProjectedGAN(ProjectedGAN.complete(settings_of("projected", **given), 0))
    assert [min(model._levels[model.stage(step / 8)]) for step in range(8)] == sides


@pytest.mark.slow
@pytest.mark.cpu
@pytest.mark.usefixtures("reloaded_here")
def test_a_run_grows_by_itself_and_is_used_at_its_full_size_on_the_way(on_two_ranks, backbone, tmp_path, command):
    whole = gan_dist.fit(**GROWING, backbone=backbone, out=tmp_path / "whole")
    assert [line["size"] for line in metrics(whole)] == [48, 96]
    assert tensors(whole)["network/generator/up4_detail/kernel"].any()

    early = gan_dist.load(on_two_ranks / "early")
    assert not tensors(on_two_ranks / "early")["network/generator/up4_detail/kernel"].any()
    (picture,) = early.generate(seed=3)
    np.testing.assert_array_equal(picture, picture[::2, ::2].repeat(2, axis=0).repeat(2, axis=1))
    np.testing.assert_allclose(early.generate(latents=early.latents(seed=3))[0], picture, atol=1)
    assert command("export", on_two_ranks / "early", "--out", tmp_path / "early.keras")[0] == 0

    assert not differing(tensors(on_two_ranks / "grown"), tensors(whole))
    assert command("export", whole, "--format", "onnx", "--out", tmp_path / "late.onnx")[0] == 0


@pytest.mark.slow
def test_a_larger_run_starts_as_the_smaller_one_enlarged(run, tmp_path):
    larger = gan_dist.fit(init_from=run, image_size=64, base_size=32, max_images=40, steps=0, out=tmp_path / "larger")
    ours, theirs = (tensors(one, prefix="network/generator/to_image") for one in (larger, run))
    assert not differing(ours, theirs) and gan_dist.load(larger).generate().shape == (1, 64, 64, 1)


def test_a_subclass_with_its_own_generator_has_one_level_and_no_styles():
    class Own(ProjectedGAN):
        def generator(self):
            return super().generator()

    model = Own(Own.complete(settings_of("projected", image_size=256), 0))
    assert model.stage(1.0) == 0 and "style" not in model.abilities
    with pytest.raises(gan_dist.UsageError, match="one level"):
        Own.complete(settings_of("projected", image_size=512), 0)
