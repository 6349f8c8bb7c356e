"""Absurd input is refused at once, and odd text stays text."""

import dataclasses
import importlib
import os
import random
import shutil
import sys
import tomllib
import typing
import zipfile

import numpy as np
import pytest
from helpers import MODELS, PROGRAMS, ROOT, TINY, finish, flags, job_for, take_steps, write_images

import gan_dist
from gan_dist import cli
from gan_dist.data.loading import cache
from gan_dist.data.sources.files import FileSource
from gan_dist.data.sources.opening import open_source
from gan_dist.distributed.supervision.elastic import ElasticSettings
from gan_dist.protocol import registry
from gan_dist.runtime import hardware
from gan_dist.settings.migration import of_checkpoint
from gan_dist.settings.reading import ReadingSettings
from gan_dist.settings.schema import Bounds, annotations, declarations

pytestmark = pytest.mark.as_shipped

RUN = ROOT / "tests/fixtures/release-1/dcgan/run"


def leaves(kind):
    is_leaf = typing.get_origin(kind) in (None, typing.Literal)
    return [kind] if is_leaf else [leaf for part in typing.get_args(kind) for leaf in leaves(part)]


def numbers_of(schema):
    """Each numeric setting's type and range."""
    return {
        name: (number, next((x for x in found if isinstance(x, Bounds)), declarations(schema)[name].bounds))
        for name, kind in annotations(schema).items()
        for found in [leaves(kind)]
        for number in {int, float} & {leaf for leaf in found if isinstance(leaf, type)}
    }


def test_every_number_of_every_command_has_a_range():
    commands = [importlib.import_module(f"gan_dist.{name.replace('-', '_')}") for name in cli.COMMANDS]
    schemas = [module.Options for module in commands if hasattr(module, "Options")]
    for schema in [*schemas, ElasticSettings, *(registry.find(name).Settings for name in registry.built_in())]:
        for name, (_, bounds) in numbers_of(schema).items():
            assert bounds and -1e39 <= bounds.least <= bounds.most <= 1e39, (schema, name)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train --batch-size 1000000000", "from 1 to 1000000"),
        ("train --width 100000", "from 1 to 65536"),
        ("train --epochs 1e308", "--epochs must be"),
        ("train --model cyclegan --beta1 5", "--beta1 must be"),
        ("train --width 60000", "GiB"),
        ("train --batch-size 1000000 --image-size 256", "GiB"),
        ("train --model cyclegan --image-size 2048 --batch-size 4096", "GiB"),
        ("train --batch-size 1000000 --micro-batch 16", "passes"),
        ("train --workers 4096 --batch-size 4096 --group-size 1", "cannot fit"),
        (f"generate {RUN} --truncation 1e308", "from 0 to 100"),
        (f"generate {RUN} --count 1000000 --grid", "pixels"),
        (f"generate {RUN} --frames 1000000 --interpolate", "pixels"),
    ],
)
def test_absurd_numbers_are_refused(tmp_path, refused, monkeypatch, words, message):
    monkeypatch.setattr(hardware, "memory", lambda: 2**35)
    assert message in refused(*words.split(), "--out", tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_the_library_and_evaluate_have_the_same_limits_and_stored_runs_have_none(refused):
    assert "from 1 to 1000000" in refused("evaluate", RUN, "--count", 10**9)
    with pytest.raises(gan_dist.UsageError, match="truncation"):
        gan_dist.load(RUN).generate(truncation=1e308)
    assert of_checkpoint(registry.find("cyclegan").Settings, dict(jitter=5.0, steps=10**16), "a run")["steps"] == 10**16


@pytest.mark.slow
@pytest.mark.cpu
def test_a_huge_model_is_refused_without_being_built(tmp_path):
    peak = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read()))"
    program = [sys.executable, "-c", f"{peak}; from gan_dist import cli; cli.main()"]
    text = finish([*program, "train", "--width", 60000, "--out", tmp_path / "run"], tmp_path, status=2)
    assert "weights" in text and int(text.partition("VmHWM:")[2].split()[0]) < 1.5 * 2**20


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_any_settings_are_refused_clearly_or_take_a_step(seed, monkeypatch):
    """It draws until some do."""
    monkeypatch.setattr(hardware, "memory", lambda: 2**28)
    draw, name = random.Random(seed), list(MODELS)[seed % len(MODELS)]
    schema = registry.find(name).Settings
    choices = {
        key: [kind(x) for x in (b.least, b.least + 1, b.least + 2.5, b.most, 10 * b.most)]
        for key, (kind, b) in numbers_of(schema).items()
    }
    for field in dataclasses.fields(schema):
        options = [x for leaf in leaves(annotations(schema)[field.name]) for x in typing.get_args(leaf)]
        choices |= {field.name: [False, True]} if isinstance(field.default, bool) else {}
        choices |= {field.name: options} if options else {}
    for _ in range(40):
        settings = MODELS[name] | dict(batch_size=4, group_size=2, eager=True)
        for key in draw.sample(sorted(choices.keys() - {"comm", "device", "workers", "eager"}), 3):
            settings[key] = draw.choice(choices[key])
        try:
            job = job_for(**settings)
            take_steps(job, 1)
        except gan_dist.UsageError as error:
            assert "--" in str(error), settings
        else:
            assert job.state.step == 1
            return
    pytest.fail("every draw was refused")


def test_a_file_that_unpacks_to_gigabytes_is_not_unpacked(tmp_path, refused, command):
    write_images(tmp_path, ["a.png"])
    with zipfile.ZipFile(tmp_path / "set.zip", "w") as archive:
        archive.write(tmp_path / "a.png", "a.png")
        for name in ("huge.png", "huge.bin"):
            archive.writestr(name, bytes(9))
            archive.getinfo(name).file_size = 2**31
    words = ["prepare", tmp_path / "set.zip", "--out", tmp_path / "set.npz"]
    assert "huge.png: it has 2,048 MiB" in refused(*words)
    assert "1 used, 0 converted, 1 ignored, 1 rejected" in command(*words, "--skip-bad")[1]


@pytest.mark.parametrize("data", ["photos", "set.npz"])
@pytest.mark.parametrize("fault", ["a file", "full"])
def test_trouble_with_the_cache_is_not_blamed_on_the_data(tmp_path, monkeypatch, command, refused, data, fault):
    assert command("prepare", write_images(tmp_path / "photos", ["a.png"]), "--out", tmp_path / "set.npz")[0] == 0
    monkeypatch.setattr("gan_dist.data.sources.arrays.stored._IN_MEMORY", 99)
    monkeypatch.setenv("GAN_DIST_CACHE", str(tmp_path / "cache"))
    if fault == "full":
        usage = shutil.disk_usage(tmp_path)._replace(free=0)
        monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    else:
        (tmp_path / "cache").touch()
    text = refused("prepare", tmp_path / data, "--out", tmp_path / "again.npz")
    assert f"the cache {tmp_path / 'cache'}" in text and "GAN_DIST_CACHE" in text


def test_hosts_that_share_a_cache_keep_their_entries(tmp_path, monkeypatch):
    def on(host, folder):
        monkeypatch.setattr("socket.gethostname", lambda: host)
        source = open_source(str(tmp_path / folder), ReadingSettings())
        source.label = "the same path on each host"
        return cache.load(source, 8)

    monkeypatch.setenv("GAN_DIST_CACHE", str(tmp_path / "cache"))
    shutil.copytree(write_images(tmp_path / "one", ["a.png"]), tmp_path / "copy")
    write_images(tmp_path / "other", ["a.png", "b.png"])
    places = [("alpha", "one"), ("alpha", "copy"), ("beta", "other")]
    first = [on(*place).summary.fingerprint for place in places]
    with monkeypatch.context() as patch:
        patch.setattr(FileSource, "read", None)
        assert [on(*place).summary.fingerprint for place in places] == first
    assert len(list(tmp_path.rglob("images.npy"))) == 2
    on("beta", write_images(tmp_path / "other", ["c.png"]))
    assert sorted(len(np.load(path)) for path in tmp_path.rglob("images.npy")) == [1, 3]  # its outdated one has gone


@pytest.mark.slow
def test_paths_that_are_not_utf_8_are_stored_and_read_back(tmp_path, command):
    home = tmp_path / os.fsdecode(b"caf\xe9")
    run = gan_dist.fit(**TINY, data=write_images(home / "data", ["a.png"]), steps=0, out=home / "run")
    assert tomllib.loads((run / "config.toml").read_text())["steps"] == 0
    assert job_for(config=run / "config.toml").settings.data == str(home / "data")
    (run / "config.toml").write_text((run / "config.toml").read_text().replace("\\U0010FFE9", "\\udce9"))
    assert job_for(config=run / "config.toml").settings.data == str(home / "data")
    for words in (["generate", "--out", home / "drawn"], ["report"], ["export", "--out", home / "g.keras"]):
        assert command(words[0], run, *words[1:])[0] == 0


def test_escape_codes_in_names_do_not_reach_the_terminal(tmp_path, refused):
    (write_images(tmp_path / "data", ["a.png"]) / "\x1b]0;title\x07\x9b2J\r.png").touch()
    assert r"\x1b]0;title\x07\x9b2J\r.png" in refused("prepare", tmp_path / "data", "--out", tmp_path / "a.npz")


def test_running_a_runs_own_code_is_said_even_in_a_dry_run(tmp_path, command):
    run = gan_dist.fit(PROGRAMS / "faulty_gan.py", steps=0, out=tmp_path / "run")
    for source in (dict(out=run), dict(init_from=run, out=tmp_path / "new")):
        assert "Running the model's code in" in command("train", *flags(**source, dry_run=True))[1]
