"""export --format run, and runs on Hugging Face."""

import contextlib
import functools
import shutil
import sys

import huggingface_hub.constants
import numpy as np
import pytest
from helpers import MODELS, ROOT, differing, flags, noise, tensors, write_images, write_resnet
from hub import serving
from official import OFFICIAL, TRANSLATORS

import gan_dist
from gan_dist.run_storage.published.opening import open_weights

pytestmark = pytest.mark.usefixtures("no_report")
SECRET = "patient-records"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
    with contextlib.ExitStack() as stack:

        def publish(**revisions):
            api = huggingface_hub.HfApi(stack.enter_context(serving(revisions)), token=False)
            download = functools.partial(huggingface_hub.snapshot_download, endpoint=api.endpoint, token=False)
            monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
            monkeypatch.setattr(huggingface_hub, "list_repo_files", api.list_repo_files)

        yield publish


@pytest.fixture(scope="module")
def original(tmp_path_factory, no_report):
    folder = tmp_path_factory.mktemp(SECRET)
    data = write_images(folder / "data", [f"{name}/{index}.png" for name in ("cat", "```<b>") for index in range(4)])
    return gan_dist.fit(
        **MODELS["stylegan2"] | dict(image_size=16), data=data, steps=2, eval_every=1, eval_count=8, out=folder / "run"
    )


def export(command, run, out, *more):
    status, text = command("export", run, "--format", "run", "--out", out, *more)
    assert status == 0, text
    return out


def test_an_export_draws_the_same_without_the_original_and_holds_nothing_private(original, tmp_path, command, refused):
    copy = shutil.copytree(original, tmp_path / "copy")
    shared = shutil.move(export(command, copy, tmp_path / "export"), tmp_path / "elsewhere")
    shutil.rmtree(copy)
    np.testing.assert_array_equal(
        gan_dist.load(shared, checkpoint="best").generate(4), gan_dist.load(original).generate(4)
    )
    assert {name.split("/")[0] for name in tensors(shared)} == {"network", "ema", "state"}
    assert not any(SECRET.encode() in path.read_bytes() for path in shared.rglob("*") if path.is_file())
    card = huggingface_hub.ModelCard.load(shared / "README.md")
    assert card.data.library_name == "gan_dist" and '````json\n["```<b>", "cat"]\n````' in card.text
    assert all(part in card.text for part in ("| fd |", '"features": "builtin"', "batch_size = 8", "(samples/step-"))
    assert "Give --data" in refused("evaluate", shared) and "--init-from" in refused("train", "--out", shared)
    for words in (
        ["evaluate", "--data", original.parent / "data", "--count", 8],
        ["report", "--out", tmp_path / "a.html"],
    ):
        assert command(words[0], shared, *words[1:])[0] == 0


def test_fine_tuning_an_export_is_fine_tuning_the_run(original, tmp_path, command):
    shared, data = export(command, original, tmp_path / "export"), original.parent / "data"
    runs = [
        gan_dist.fit(init_from=start, data=data, steps=1, batch_size=8, out=tmp_path / f"from-{start.name}")
        for start in (original, shared)
    ]
    assert not differing(*map(tensors, runs))


def test_only_an_unedited_export_is_replaced(original, tmp_path, command, refused):
    export(command, original, tmp_path, "--checkpoint", 1)
    assert [path.name for path in export(command, original, tmp_path).glob("checkpoints/*")] == [
        "step-00000002.safetensors"
    ]
    (card := tmp_path / "README.md").write_text(card.read_text().replace("## Scores", "## My scores"))
    for out in (tmp_path, original):
        assert "Give a new path" in refused("export", original, "--format", "run", "--out", out)


@pytest.mark.slow
def test_a_translators_export_has_no_pool_and_no_training_image(tmp_path, command):
    run = gan_dist.fit(**MODELS["cyclegan"], steps=1, out=tmp_path / "run")
    shared, image = export(command, run, tmp_path / "export"), noise(0, 16, 16, 1)
    assert not list(shared.rglob("*.png")) and tensors(run, prefix="state/") and not tensors(shared, prefix="state/")
    np.testing.assert_array_equal(*(gan_dist.load(one).translate(image, "b2a") for one in (run, shared)))


@pytest.mark.parametrize("name", ["plain.pth", "colourise/latest_net_G.pth", "cycle/latest_net_G_B.pth"])
def test_a_published_translators_export_translates_as_the_file_does(name, tmp_path, command):
    runs = map(gan_dist.load, (TRANSLATORS / name, export(command, TRANSLATORS / name, tmp_path)))
    np.testing.assert_array_equal(*(run.translate(noise(0, 32, 32, 3)) for run in runs))


@pytest.mark.slow
def test_a_backbone_of_ones_own_is_asked_for_again(tmp_path, command, refused):
    backbone = write_resnet(tmp_path / f"{SECRET}.safetensors")
    given = dict(image_size=32, max_images=8, steps=0, sample_every=0)
    shared = export(
        command, gan_dist.fit("projected", **given, backbone=backbone, out=tmp_path / "run"), tmp_path / "export"
    )
    words = ["train", *flags(**given, init_from=shared, out=tmp_path / "tuned"), "--dry-run"]
    assert "the-original-backbone" in refused(*words) and SECRET not in (shared / "README.md").read_text()
    assert "0 tensors fresh" in command(*words, "--backbone", backbone)[1]


def test_a_run_on_the_hub_stands_wherever_a_run_does(original, tmp_path, command, refused, hub):
    hub(
        main=export(command, original, tmp_path / "new"),
        v1=export(command, original, tmp_path / "old", "--checkpoint", 1),
    )
    np.testing.assert_array_equal(gan_dist.load("hf://owner/name").generate(2), gan_dist.load(original).generate(2))
    assert gan_dist.load("hf://owner/name@v1").step == 1
    assert gan_dist.load("hf://owner/name@v1/checkpoints/step-00000001.safetensors").step == 1
    data = ["--data", original.parent / "data"]
    for words in (
        ["evaluate", "hf://owner/name", *data, "--count", 8],
        ["report", "hf://owner/name", "--out", tmp_path / "a.html"],
        ["train", "--init-from", "hf://owner/name", *data, "--steps", 0, "--out", tmp_path / "tuned"],
    ):
        assert command(*words)[0] == 0
    assert not differing(tensors(tmp_path / "tuned", prefix="network/"), tensors(original, prefix="network/"))
    assert "could not be had" in refused("generate", "hf://owner/other", "--out", tmp_path / "out")
    for url in ("hf://owner", "hf://owner/name/../other"):
        assert "not of the form" in refused("generate", url, "--out", tmp_path / "out")


def test_published_files_on_the_hub(tmp_path, command, refused, hub):
    for name in ("one/ffhq.pkl", "two/latest_net_G_A.pth", "two/latest_net_G_B.pth"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(
            OFFICIAL / "stylegan2-32.pkl" if name.endswith("pkl") else TRANSLATORS / "plain.pth", tmp_path / name
        )
    hub(main=tmp_path / "one", two=tmp_path / "two")
    assert "latest_net_G_B.pth" in refused("export", "hf://owner/name@two", "--out", tmp_path / "a.keras")
    assert open_weights("hf://owner/name@two/latest_net_G_A.pth").directions == ["a2b", "b2a"]
    shared = export(command, "hf://owner/name", tmp_path / "export")
    assert not differing(tensors(shared), open_weights(tmp_path / "one/ffhq.pkl", for_training=True).tensors)


def test_code_from_the_hub_runs_only_if_trusted(tmp_path, command, refused, hub, monkeypatch):
    (source := tmp_path / SECRET).mkdir()
    (source / "hub_sign.py").write_text("import os\nopen(os.environ['SIGN'], 'w').close()\n")
    (source / "gan.py").write_text((ROOT / "examples/my_gan.py").read_text() + "import hub_sign\n")
    monkeypatch.setenv("SIGN", str(sign := tmp_path / "sign"))
    run = gan_dist.fit(
        source / "gan.py", image_size=8, hidden=8, max_images=9, batch_size=8, steps=0, out=source / "run"
    )
    expected = gan_dist.load(run).generate(2)
    hub(main=export(command, run, tmp_path / "export"))
    shutil.rmtree(source)
    sign.unlink()
    monkeypatch.delitem(sys.modules, "hub_sign", raising=False)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another-user"))
    for words in (["generate"], ["report"], ["train", "--init-from"]):
        assert "--trust-code" in refused(*words, "hf://owner/name", "--out", tmp_path / "out")
    assert not sign.exists()
    shutil.rmtree(tmp_path / "hub-cache")
    np.testing.assert_array_equal(
        gan_dist.load("hf://owner/name/checkpoints/step-00000000.safetensors", trust_code=True).generate(2), expected
    )
    assert sign.exists()
