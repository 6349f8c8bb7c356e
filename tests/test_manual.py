"""The manual's commands are accepted, those of the README and the tutorial run, and its flags exist."""

import importlib
import itertools
import math
import re
import shlex
import shutil
from pathlib import Path

import pytest
import reference
import seeded
import yaml
from autoencoder_files import folder_of
from helpers import ROOT, skip_if_offline, write_images, write_vgg
from pickling import write_state_dict
from scenes import mask, save

import gan_dist
from gan_dist.settings.flags import Parser
from gan_dist.settings.schema import annotations, check

pytestmark = pytest.mark.as_shipped

_OURS = re.compile(r"(?:gan-dist |python -m gan_dist\.)([a-z][a-z_-]+)(.*)")
_SCRIPTS = re.compile(r'(?:launch/ssh\.sh \S+|launch/slurm\.sbatch|make (?:cluster|demo) ARGS=")(.*?)"?$')
_PUBLISHED = {".pkl": "official/stylegan2-32.pkl", ".pth": "official/resnet_9blocks.pth"}
_DATA_FLAGS = ("--data", "--data-a", "--data-b", "--test-data")


def shown():
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))):
        text = path.read_text().replace("\\\n", " ")
        for block in re.findall(r"```sh\n(.*?)```", text, re.DOTALL):
            yield from block.splitlines()
        yield from re.findall(r"`([^`\n]*(?:gan-dist train|gan_dist\.train)[^`\n]*)`", text)
    for path in sorted(ROOT.glob("launch/*")):
        yield from re.findall(r"^#   (\S.*)", path.read_text(), re.MULTILINE)


def commands():
    """Each as its name, its words and its ranks."""
    for line in dict.fromkeys(line.partition("  #")[0].strip() for line in shown()):
        if match := _OURS.search(line):
            name, words = match[1], shlex.split(re.sub(r"[][]", "", match[2]))
        elif match := _SCRIPTS.search(line):
            name, words = "train", shlex.split(match[1])
        else:
            continue
        if name == "elastic":
            name, words = "train", words[words.index("--") + 1 :]
        counts = re.findall(r"(?:-np|--max-workers|--nodes|--ntasks-per-node|WORKERS|SLOTS)[ =](\d+)", line)
        ranks = math.prod(map(int, counts)) if counts else sum(map(int, re.findall(r"\w:(\d+)\b", line))) or 1
        if "--help" not in words and "--tpu" not in words:  # a TPU is looked up over the network
            yield pytest.param(name, words, ranks, id=line[:100])


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    names = [f"{folder}/{n}.png" for folder in ("trainA", "trainB") for n in range(2)]
    return write_images(tmp_path_factory.mktemp("data"), names, (32, 32))


def _without_downloads(folder):
    return ["--backbone", write_vgg(folder / "vgg.safetensors"), "--lpips", "none"]


def test_the_commands_are_found():
    ranks = [command.values[2] for command in commands() if command.values[0] == "train"]
    assert len(ranks) > 15 and {1, 2, 4, 8} <= set(ranks)


@pytest.mark.cpu
@pytest.mark.slow
@pytest.mark.parametrize(("name", "words", "ranks"), list(commands()))
def test_a_command_of_the_manual(name, words, ranks, data, tmp_path, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = [ROOT / word if word.startswith("examples/") else word for word in words]
    if name != "train":
        options = importlib.import_module(f"gan_dist.{name.replace('-', '_')}").Options
        positional = [
            field for field in ("run", "runs", "subject", "path", "folder", "input") if field in annotations(options)
        ]
        assert check(options, Parser(name, None, options, positional).given(words)) or not words
        return
    if "runs/imported" in words:
        words = [*words, "--model", "cyclegan"]
    stand_ins = dict.fromkeys(_DATA_FLAGS, data / "trainA")
    stand_ins |= {"--data": data, "--backup": f"file://{tmp_path}/backup"}
    stand_ins["--config"] = ROOT / "tests/fixtures/release-1/dcgan/run/config.toml"
    if "--masks" in words:
        stand_ins["--data-a"] = save(tmp_path / "masks", "{}.png", [mask(0), mask(1)])
    source = next((_PUBLISHED[w[-4:]] for w in map(str, words) if w[-4:] in _PUBLISHED), "release-1/biggan/run")
    stand_ins["--init-from"] = ROOT / "tests/fixtures" / source
    if "upscaler" in words or "--degrade" in words:
        stand_ins["--init-from"] = write_state_dict(tmp_path / "x4.pth", seeded.compact(scale=4))
        stand_ins["--data"] = data / "trainA"
        stand_ins["--test-data"] = write_images(tmp_path / "held-out", ["a.png"], (32, 32))
        words = [*words, *_without_downloads(tmp_path)]
    if "autoencoder" in words or "--freeze-encoder" in words:
        stand_ins["--init-from"], words = folder_of("kl", tmp_path / "vae"), [*words, "--lpips-weight", 0]
    words = [stand_ins.get(before, word) for before, word in zip([None, *words], words, strict=False)]
    status, text = command("train", "--workers", ranks, *words, "--dry-run")
    skip_if_offline(text)
    assert status == 0 and (ranks == 1 or f" {ranks} on 1 host" in text), text


@pytest.mark.cpu
@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md"])
def test_the_commands_of_a_first_page_run_one_after_the_other(page, tmp_path, command, monkeypatch):
    """Shortened, on small images, and in this process in place of horovodrun's ranks."""
    monkeypatch.chdir(tmp_path)
    for folder in ("photos", "mine", "portraits", "horses", "horse2zebra/trainA", "horse2zebra/trainB"):
        write_images(folder, [f"{folder[-1] * (number + 1)}.jpg" for number in range(3)], (32, 32))
    for name in ("ffhq.pkl", "latest_net_G_A.pth"):
        shutil.copy(ROOT / "tests/fixtures" / _PUBLISHED[name[-4:]], name)
    folder_of("kl", tmp_path / "sd-vae-ft-mse")
    text = (ROOT / page).read_text()
    found = _OURS.findall(re.sub(r"  #.*", "", "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL))))
    assert len(found) >= 7
    for number, (name, rest) in enumerate(found, start=1):
        words = shlex.split(rest.replace("hf://stabilityai/", ""))
        short = {
            "train": [
                "--stop-at",
                min(number, 3),
                "--eager",
                *["--eval-every", 1, "--eval-count", 4] * ("--patience" in words),
                *_without_downloads(tmp_path) * ("upscaler" in words),
                *["--lpips-weight", 0, "--image-size", 16] * ("--freeze-encoder" in words),
            ],
            "evaluate": ["--count", 4],
            "project": ["--steps", 2],
            "generate": ["--frames", 2],
        }
        status, said = command(name, *words, *short.get(name, []))
        skip_if_offline(said)
        assert status == 0, said
        for flag, value in itertools.pairwise(words):
            if flag in ("--out", "--video"):
                assert any(Path(value).iterdir()) if Path(value).is_dir() else Path(value).stat().st_size
    for name in re.findall(r"`((?:photos-|runs/|pictures/)[\w./-]+)`", text):
        assert Path(name).exists(), name


def test_the_reference_is_current():
    for path, text in reference.pages().items():
        assert path.read_text() == text, "run `make reference`"


def test_the_flags_that_the_pages_for_newcomers_name_exist():
    known = set(re.findall(r"`(--[\w-]+)`", (ROOT / "docs/reference/commands.md").read_text()))
    rows = [row.split("|") for row in (ROOT / "docs/migrating.md").read_text().splitlines() if row.startswith("|")]
    rows += [row.split("|") for row in (ROOT / "docs/upscaling.md").read_text().splitlines() if row.startswith("|")]
    texts = [row[2] for row in rows] + [(ROOT / f"docs/{n}.md").read_text() for n in ("troubleshooting", "glossary")]
    named = {flag.replace("--no-", "--") for flag in re.findall(r"(?<![\w-])--[a-z][\w-]*", " ".join(texts))}
    assert len(named) > 50 and named <= known


def test_the_citation_has_the_version(command):
    assert yaml.safe_load((ROOT / "CITATION.cff").read_text())["version"] == gan_dist.__version__
    assert command("--version") == (0, f"gan-dist {gan_dist.__version__}\n")
