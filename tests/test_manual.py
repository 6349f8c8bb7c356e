"""Every command that the manual shows is accepted, and every training job starts on the ranks that it names."""

import importlib
import math
import re
import shlex

import pytest
from helpers import ROOT, skip_if_offline, write_images
from scenes import mask, save

from gan_dist.settings.flags import Parser
from gan_dist.settings.schema import annotations, check

_OURS = re.compile(r"(?:gan-dist |python -m gan_dist\.)([a-z][a-z_-]+)(.*)")
_SCRIPTS = re.compile(r'(?:launch/ssh\.sh \S+|launch/slurm\.sbatch|make (?:cluster|demo) ARGS=")(.*?)"?$')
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
    stand_ins["--data"] = data
    if "--masks" in words:
        stand_ins["--data-a"] = save(tmp_path / "masks", "{}.png", [mask(0), mask(1)])
    published = {".pkl": "official/stylegan2-32.pkl", ".pth": "official/resnet_9blocks.pth"}
    source = next((published[word[-4:]] for word in map(str, words) if word[-4:] in published), "release-1/biggan/run")
    stand_ins["--init-from"] = ROOT / "tests/fixtures" / source
    words = [stand_ins.get(before, word) for before, word in zip([None, *words], words, strict=False)]
    status, text = command("train", "--workers", ranks, *words, "--dry-run")
    skip_if_offline(text)
    assert status == 0 and (ranks == 1 or f" {ranks} on 1 host" in text), text
