"""Changing one thing in a built-in model, through the public API."""

import dataclasses
import re
import shutil
import sys

import numpy as np
import pytest
import tensorflow as tf
from helpers import MODELS, ROOT, TINY, finish, in_pass, job_for, metrics, take_steps, tensors
from keras import ops

import gan_dist
from gan_dist import nn
from gan_dist.models.dcgan import DCGAN
from gan_dist.models.stylegan2 import StyleGAN2
from gan_dist.protocol import registry

EXAMPLE = ROOT / "examples/consistency.py"


def losses_of(job):
    return {name: x for outcome in take_steps(job, 1)[0].outcomes for name, x in outcome.losses.items()}


@pytest.mark.parametrize("name", ["dcgan", "stylegan2", "r3gan", "pix2pix", "cyclegan", "style-alae"])
def test_every_model_adds_the_terms_of_its_hooks_to_its_losses(name, monkeypatch):
    monkeypatch.setattr("gan_dist.job.prepare.find_faults", lambda model: [])  # it would take three more passes a job

    class Regularised(registry.find(name)):
        def critic(self, images, condition):
            return super().critic(images, condition) + self.shift

        def d_loss(self, forward):
            again = self.critic(forward.reals, forward.condition)
            return super().d_loss(forward) | {"more_d": 0 * again + self.extra, nn.Metric("seen/logit"): again}

        def g_loss(self, forward):
            return super().g_loss(forward) | {"more_g": 0 * forward.fakes + self.extra}

    def found(shift, extra):
        Regularised.shift, Regularised.extra = shift, extra
        settings = {key: value for key, value in MODELS[name].items() if key != "model"}
        rates = dict(lr_d=0) if issubclass(Regularised, gan_dist.AdversarialModel) else dict(lr=0)
        return losses_of(job_for(Regularised, **settings, **rates, eager=True))

    plain, changed, calls = found(0, 0), found(0, 3), 2 if name == "cyclegan" else 1
    assert [changed[key] - plain[key] for key in ("d", "g", "more_d", "more_g")] == pytest.approx([3 * calls] * 4, 1e-4)
    assert found(5, 0)["seen/logit"] == pytest.approx(plain["seen/logit"] + 5 * calls, rel=1e-4)


@pytest.mark.parametrize("updates", ["simultaneous", "alternating"])
def test_another_relativistic_loss_gets_the_real_logits_and_depends_on_no_worker(updates):
    def d(real, fake):
        return ops.softplus(nn.group_mean(fake) - real) + ops.softplus(fake - nn.group_mean(real))

    class Averaging(DCGAN):
        named_losses = {**DCGAN.named_losses, "ragan": nn.Loss(d, lambda real, fake: d(fake, real), boundary=None)}

    found = losses_of(job_for(Averaging, **TINY, loss="ragan", updates=updates, bitwise=True, eager=True))
    assert 0 < found["g"] < 5 and found["g"] != found["d"]
    with pytest.raises(gan_dist.UsageError, match=r"--loss cannot be 'ragan'\. Choose from: gan, lsgan"):
        job_for(**TINY, loss="ragan")


def test_group_mean_stays_within_the_group():
    with in_pass(4, 2):
        assert nn.group_mean(tf.constant([[1.0], [3], [10], [20]])).numpy().ravel().tolist() == [2, 2, 15, 15]


def test_a_metric_is_logged_under_its_own_name_and_a_loss_under_loss(tmp_path):
    class Logging(DCGAN):
        def d_loss(self, forward):
            return super().d_loss(forward) | {nn.Metric("logits/real"): forward.real_logits, "ada/x": forward.reals}

    run = gan_dist.fit(Logging, **TINY, steps=1, eager=True, out=tmp_path)
    assert {"logits/real", "loss/ada/x"} < metrics(run)[0].keys() and "Other values" in (
        run / "report.html"
    ).read_text()


@pytest.mark.parametrize(
    ("terms", "message"), [(lambda x: x, "are a dict"), (lambda x: {"a": ops.mean(x)}, "a sample")]
)
def test_a_hook_that_returns_no_terms_is_refused(terms, message):
    class Wrong(DCGAN):
        def d_loss(self, forward):
            return terms(forward.real_logits)

    with pytest.raises(gan_dist.UsageError, match=message):
        job_for(Wrong, **TINY)


@pytest.mark.parametrize("hook", ["critic", "d_loss", "g_loss"])
def test_a_hook_with_the_wrong_arguments_is_refused(hook):
    with pytest.raises(gan_dist.UsageError, match=f"`{hook}` must be a method that takes"):
        job_for(type("Mistyped", (DCGAN,), {hook: lambda self, real, fake, more: {}}), **TINY)


@pytest.mark.parametrize(("name", "states"), [("pix2pix", ["ada"]), ("cyclegan", ["ada_a", "ada_b"])])
def test_the_translators_take_ada_and_diffaugment(name, states):
    settings = MODELS[name] | dict(eager=True, lr=0)
    plain = losses_of(job_for(**settings))
    for more in (dict(augment="color,translation,cutout"), dict(augment="ada", ada_p=1)):
        found = losses_of(job_for(**settings, **more))
        assert found["d"] != pytest.approx(plain["d"], rel=1e-5)
    job = job_for(**settings, augment="ada", ada_target=0, ada_images=40)
    for state in states:
        job.state.model.state[state].signs.value.assign(1.0)
    assert [x for key, x in losses_of(job).items() if key.endswith("/p")] == pytest.approx([0.1] * len(states))


def test_both_sides_of_a_pair_are_moved_alike_and_only_the_output_is_recoloured():
    side = tf.random.stateless_uniform([6, 16, 16, 3], [0, 0], -1, 1)
    pairs, augmenters = tf.concat([side, side], axis=-1), [nn.AdaptiveAugment(0.6, 0, color=c) for c in (0, 1)]
    with in_pass(6):
        moved = nn.diff_augment(pairs, ["translation", "cutout"], 3), augmenters[0](pairs, p=1.0, kept_channels=3)
    for found in moved:
        np.testing.assert_allclose(found[..., :3], found[..., 3:], atol=1e-5)
        assert np.abs(found - pairs).max() > 0.5
    with in_pass(6):
        coloured = nn.diff_augment(pairs, ["color"], 3).numpy()
    assert np.array_equal(coloured[..., :3], side) and np.abs(coloured[..., 3:] - side).max() > 0.1


@pytest.mark.parametrize("size", [16, 32, 64])
def test_pix2pix_has_dropout_at_every_size(size):
    settings = MODELS["pix2pix"] | dict(image_size=size, d_depth=1, eager=True)
    assert len({losses_of(job_for(**settings, dropout=rate))["l1"] for rate in (0, 0.5)}) == 2


def test_an_earlier_pix2pix_run_keeps_the_dropout_that_it_had():
    from gan_dist.settings.migration import of_checkpoint

    schema = registry.find("pix2pix").Settings
    assert [of_checkpoint(schema, {"depth": depth}, "")["dropout_layers"] for depth in (3, 5, 6, 8)] == [0, 0, 1, 3]


def test_a_preset_does_the_same_under_another_name():
    class Renamed(StyleGAN2):
        presets = {**StyleGAN2.presets, "mine": StyleGAN2.presets["default"]}

    one, other = (
        vars(job_for(Renamed, preset=name, image_size=8, max_images=40).settings) for name in ("default", "mine")
    )
    assert [name for name in one if one[name] != other[name]] == ["preset"]


def test_the_help_of_a_subclass_has_its_parents_flags_and_its_presets_values(command):
    def shown(flag, *words):
        text = " ".join(command("train", *words, "--help")[1].split())
        return re.search(rf" {flag}[ ,].*?(?= --[a-z0-9-]+(?:, --no| [A-Z0-9]+ [A-Z])|$)", text)[0]

    assert all(shown(flag, "--model", EXAMPLE) for flag in ("--r1 R1", "--loss LOSS", "--most-width WIDTH"))
    assert "(default: ada)" in shown("--augment AUGMENT", "--model", EXAMPLE)
    assert "(default: hinge)" in shown("--loss LOSS", "--model", "projected")
    assert "(default: 16)" in shown("--batch-size SIZE", "--model", "projected")
    assert "(default: 64)" in shown("--batch-size SIZE", "--model", "stylegan2", "--preset", "cifar")
    assert shown("--d-skips", "--model", "stylegan2").startswith(" --d-skips, --no-d-skips Whether")


@pytest.mark.slow
def test_mypy_finds_a_misspelt_setting(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from gan_dist.models.stylegan2 import StyleGAN2\n"
        "class Mine(StyleGAN2):\n"
        "    def sizes_of(self) -> list[int]:\n"
        "        return [2 * self.settings.most_width, self.settings.most_widht]\n"
    )
    text = finish(
        [sys.executable, "-m", "mypy", "--follow-imports=silent", tmp_path / "mine.py"], tmp_path, 1, cwd=ROOT
    )
    assert 'has no attribute "most_widht"' in text and "Found 1 error" in text


@pytest.mark.slow
def test_the_example_fine_tunes_a_built_in_run_and_goes_back(tmp_path, capfd, command):
    assert len(EXAMPLE.read_text().splitlines()) < 20
    small = dict(batch_size=4, group_size=2, max_images=40, precision="float32", eager=True)
    source = ROOT / "tests/fixtures/release-2/stylegan2-cifar/run"
    run = gan_dist.fit(EXAMPLE, **small, init_from=source, steps=1, out=tmp_path / "tuned")
    assert metrics(run)[0]["loss/consistency"] > 0 and gan_dist.load(run).settings.d_mapping_layers == 8
    job_for(**small, model="stylegan2", init_from=run)
    job_for(**small, model=EXAMPLE, conditional=False, init_from=ROOT / "tests/fixtures/official/stylegan2-32.pkl")
    counts = re.findall(r"(\d+) tensors taken.*; 0 tensors fresh; 0 tensors left unused", capfd.readouterr().out)
    assert len(counts) == 3 and counts[0] == counts[1] == str(len(tensors(source, prefix="network/")))
    assert command("export", run, "--format", "torch", "--out", tmp_path / "g.safetensors")[0] == 0


@pytest.mark.slow
def test_a_subclass_with_another_generator_has_no_official_form(tmp_path, refused):
    (tmp_path / "mine.py").write_text(
        "from gan_dist.models.stylegan2 import StyleGAN2\n"
        "class Mine(StyleGAN2):\n"
        "    def activate(self, x, gain=1.0): return x\n"
    )
    run = gan_dist.fit(**MODELS["stylegan2"] | dict(model=tmp_path / "mine.py"), steps=0, out=tmp_path / "run")
    assert "no official form" in refused("export", run, "--format", "torch", "--out", tmp_path / "g.safetensors")


def test_a_subclass_takes_its_parents_shape_and_not_its_classes(tmp_path, capfd):
    from helpers import write_images

    class Own(StyleGAN2):
        @dataclasses.dataclass(frozen=True, kw_only=True)
        class Settings(StyleGAN2.Settings):
            strength: float = 1.0

    source, data = ROOT / "tests/fixtures/release-2/stylegan2/run", write_images(tmp_path, ["a.png"])
    s = job_for(Own, init_from=source, data=data, batch_size=4).settings
    assert (s.most_width, s.image_size, s.conditional) == (4, 8, False)


@pytest.mark.parametrize("init_state", [True, False])
def test_fine_tuning_takes_the_models_running_averages_and_restarts_ada(init_state):
    source = ROOT / "tests/fixtures/release-2/stylegan2/run"
    state = job_for(model="stylegan2", init_from=source, init_state=init_state, max_images=40).state.model.state
    theirs = tensors(source)
    assert (
        theirs["state/path_length/value"] > 0
        and float(state["ada"].signs.read()) == 0 != theirs["state/ada/signs/value"]
    )
    assert float(state["path_length"].read()) == (theirs["state/path_length/value"] if init_state else 0)


def labelled(folder, classes):
    from helpers import write_images

    return write_images(folder, [f"{name}/{index}.png" for name in classes for index in range(2)])


@pytest.mark.parametrize("name", ["biggan", "stylegan2", "r3gan"])
@pytest.mark.parametrize("classes", [["ant", "cat", "dog"], ["ant", "bee", "cat", "dog", "fox"]])
def test_class_embeddings_follow_their_names(name, classes, tmp_path, capfd):
    settings = MODELS[name] | dict(steps=0, max_images=None, sample_every=0)
    source = gan_dist.fit(**settings, data=labelled(tmp_path / "first", ["cat", "dog", "fox"]), out=tmp_path / "source")
    model = job_for(**settings, seed=1, init_from=source, data=labelled(tmp_path / "second", classes)).state.model
    assert re.search(r"0 tensors fresh.*classes follow their names, and \d are fresh \(ant", capfd.readouterr().out)
    earlier = job_for(**settings, data=tmp_path / "first").state.model

    def outputs(model, label):
        images, labels = tf.random.stateless_normal([2, *model.data_spec.shape], [0, 0]), tf.constant([label] * 2)
        with in_pass(2, 2):
            drawn = model.networks["generator"]([model.seeded_latents([0, 1]), labels])
            return np.append(drawn, model.networks["discriminator"]([images, labels]) if name != "biggan" else [])

    for old, label in enumerate(("cat", "dog")):
        np.testing.assert_allclose(outputs(model, classes.index(label)), outputs(earlier, old), atol=2e-3)
    assert np.abs(outputs(model, 0) - outputs(earlier, 0)).max() > 0.01


def test_unrelated_classes_get_fresh_embeddings_and_numbers_match_by_position(tmp_path, capfd):
    settings = MODELS["biggan"] | dict(steps=0)
    source = gan_dist.fit(**settings, data=labelled(tmp_path / "first", ["cat", "dog"]), out=tmp_path / "source")
    for classes, fresh in ((["x", "y"], "tensors fresh (generator/embedding"), (["0", "1"], " 0 tensors fresh")):
        job_for(**settings, init_from=source, data=labelled(tmp_path / classes[0], classes))
        assert fresh in capfd.readouterr().out


@pytest.mark.slow
def test_a_resume_never_replaces_the_saved_code(tmp_path):
    shutil.copy(ROOT / "examples/my_gan.py", model := tmp_path / "mine.py")
    model.write_text(model.read_text().replace("import keras\n", "import keras\nimport helper_of_mine\n"))
    (helper := tmp_path / "helper_of_mine.py").write_text("SLOPE = 0.2\n")
    run = gan_dist.fit(model, hidden=8, steps=1, max_images=9, out=tmp_path / "run")
    helper.write_text("SLOPE = 0.2  # as in the paper\n")
    gan_dist.fit(model, steps=2, out=run)
    helper.write_text("SLOPE = 0.3\n")
    for given in (model, None):
        with pytest.raises(
            gan_dist.UsageError, match=r"helper_of_mine.py has changed.*Resume with --model \S+model.py"
        ):
            gan_dist.fit(given, steps=3, out=run)
    assert gan_dist.load(gan_dist.fit(run / "model.py", steps=3, out=run)).step == 3
    assert (run / "modules/helper_of_mine.py").read_text() == "SLOPE = 0.2\n"
