import codecs
import subprocess
import sys

import numpy as np
import pytest
from helpers import TINY, flags

from gan_dist import cli
from gan_dist.job.request import Request
from gan_dist.protocol import registry
from gan_dist.settings.files import read_config
from gan_dist.settings.flags import Parser, as_flags
from gan_dist.settings.layers import Layers, merge
from gan_dist.settings.schema import check
from gan_dist.settings.training import AdversarialSettings


def settings_for(*argv, stored=None):
    model = registry.find("dcgan")
    request = Request(lambda schema, strict: Parser("train", None, schema).given(list(map(str, argv)), strict))
    return merge(model.Settings, model.presets, Layers(stored or {}, *request.layers(model.Settings)))


def test_flags_beat_the_file_which_beats_the_preset(tmp_path):
    (tmp_path / "a.toml").write_text("preset = 'mnist'\nbatch-size = 128\nseed = 3\nlr_g = 1\n")
    s = settings_for("--config", tmp_path / "a.toml", "--seed", 4, "--steps", 9)
    assert (s.group_size, s.batch_size, s.seed, s.lr_g) == (32, 128, 4, 1.0)
    assert (s.steps, s.epochs) == (9, None)


def test_kungfu_flags_are_accepted():
    assert settings_for("--kf-optimizer", "sma", "--parallel").sync == "sma"


def test_bitwise_overrides_a_stored_precision(tmp_path):
    (tmp_path / "a.toml").write_text("precision = 'bfloat16'")
    assert settings_for("--config", tmp_path / "a.toml", "--bitwise").precision == "float32"


@pytest.mark.parametrize(("batch", "group"), [(64, 16), (32, 8), (1024, 16), (6, 1), (1, 1)])
def test_the_default_group_follows_only_the_batch(batch, group):
    assert settings_for("--batch-size", batch).group_size == group


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-8"])
def test_a_file_from_windows_is_read(tmp_path, encoding):
    (tmp_path / "a.toml").write_bytes(codecs.encode("seed = 5\r\ndata = 'C:\\é'\r\n", encoding))
    assert read_config(tmp_path / "a.toml") == {"seed": 5, "data": "C:\\é"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("batch_size = '64'", "batch_size in"),
        ("seed = true", "seed in"),
        ("bach_size = 64", "Did you mean batch_size?"),
        ("[train]\nseed = 1", "top level"),
        ("seed: 1", "not valid TOML"),
    ],
)
def test_a_bad_file_names_the_key(tmp_path, refused, text, message):
    (tmp_path / "a.toml").write_text(text)
    assert message in refused("train", "--config", tmp_path / "a.toml", "--out", tmp_path / "run")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--bach-size 8", "Did you mean --batch-size?"),
        ("--model dcgna", "Did you mean dcgan?"),
        ("--preset mnsit", "Did you mean mnist?"),
        ("--batch-size 0", "from 1 to 1000000, not 0"),
        ("--steps many", "whole number"),
        ("--lr-g nan", "a number"),
        ("--steps 1 --epochs 1", "not both"),
        ("--batch-size 10 --group-size 4", "1, 2, 5, 10"),
        ("--micro-batch 2", "less than one group"),
        ("--bitwise --sync sma", "--bitwise cannot go with --sync sma"),
        ("--bitwise --precision float16", "--bitwise cannot go with --precision"),
        ("--noise-scale --sync sma", "needs sync-sgd"),
        ("--n-critic 2 --updates simultaneous --max-images 9", "alternating"),
        ("--augment colour", "color, translation, cutout"),
        ("--preset mnist --batch-size 7 --max-images 9", "--group-size 2 or more"),
        ("--eval-every 5 --max-images 1", "two or more images"),
        pytest.param("--device gpu", "sees no GPU", marks=pytest.mark.cpu),
        ("--data /no/such/place", "does not exist"),
        ("--model biggan --image-size 48", "32, 64, 128, 256, 512"),
        ("--model style-alae --image-size 28", "cannot reach"),
        ("--model cyclegan --loss hinge", "Unknown flag --loss"),
        ("--eval-every 5 --features missing.onnx --max-images 9", "does not exist"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(tmp_path, refused, words, message):
    assert message in refused("train", *words.split(), "--out", tmp_path / "run")
    assert not list(tmp_path.iterdir())


def test_a_dry_run_prints_the_plan_and_writes_nothing(tmp_path, command, monkeypatch):
    monkeypatch.setenv("GAN_DIST_CACHE", str(tmp_path / "cache"))
    status, text = command("train", *flags(**TINY, dry_run=True, out=tmp_path / "run"))
    assert status == 0
    assert all(word in text for word in ("ranks", "devices", "float32", "parameters", "40 images"))
    assert not list(tmp_path.iterdir())


def test_help_needs_no_tensorflow():
    calls = [[name, "--help"] for name in cli.COMMANDS] + [["--help"]]
    program = f"""
import contextlib, sys
from gan_dist import cli
for argv in {calls}:
    with contextlib.suppress(SystemExit):
        cli._dispatch(argv)
assert not {{"tensorflow", "keras"}} & set(sys.modules)
"""
    text = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert text.count("usage:") == len(calls)
    assert all(flag in text for flag in ("--updates", "--model NAME --help", "--class", "--nccl"))


def test_numpy_numbers_are_settings_alone_as_with_workers():
    given = dict(steps=np.int64(3), lr_g=np.float32(0.1), flip=np.True_, channels=np.uint8(3), image_size=np.int32(16))
    given |= dict(value_range=np.array([0, 255]), minutes=np.int64(1))
    expected = dict(steps=3, lr_g=0.1, flip=True, channels=3, image_size=16, value_range=(0.0, 255.0), minutes=1.0)
    through_flags = Parser("train", None, AdversarialSettings).given(as_flags(given))
    for values in (given, through_flags):
        assert repr(check(AdversarialSettings, values)) == repr(expected)
