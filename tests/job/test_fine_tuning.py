"""--init-from and --freeze-d."""

import re

import numpy as np
import pytest
from helpers import MODELS, ROOT, TINY, differing, flags, job_for, take_steps, tensors, write_images

import gan_dist
from gan_dist.protocol.variables import read

pytestmark = pytest.mark.usefixtures("no_report")
RELEASE = ROOT / "tests/fixtures/release-1"
QUICK = dict(batch_size=4, group_size=2, max_images=9, precision="float32")


def tuned(source, capfd, **settings):
    """The job, the names of the weights that are not the source's, and the line about it."""
    job = job_for(**QUICK | settings, init_from=source)
    theirs = tensors(source)
    fresh = [name for name, value in read(job.state.weights).items() if not np.array_equal(value, theirs.get(name))]
    (line,) = re.findall("Starting from .*", capfd.readouterr().out)
    assert f"{len(job.state.weights) - len(fresh)} tensors taken" in line and f"{len(fresh)} tensors fresh" in line
    return job, fresh, line


def layers(names):
    return {"/".join(name.split("/")[1:3]) for name in names}


@pytest.mark.parametrize("name", ["dcgan-penalties", "cyclegan-tensorlayer", "style-alae", "own-model"])
def test_the_model_and_its_shape_come_from_the_source(name, capfd):
    _, fresh, line = tuned(RELEASE / name / "run", capfd, trust_code=True)
    assert not fresh and "0 tensors left unused" in line


def test_another_size_keeps_the_layers_that_fit(capfd):
    job, fresh, line = tuned(RELEASE / "dcgan/run", capfd, image_size=32)
    assert (job.settings.width, job.settings.depth) == (2, 3) and "generator/project" in line
    assert {"generator/up0", "generator/to_image", "discriminator/down0"}.isdisjoint(layers(fresh))
    assert {"generator/project", "generator/up1", "discriminator/logit"} <= layers(fresh)
    np.testing.assert_array_equal(
        job.state.averages["ema/generator/up0/kernel"], job.state.weights["network/generator/up0/kernel"]
    )


def test_a_cyclegan_keeps_its_blocks_or_says_what_it_drops(capfd):
    assert not tuned(RELEASE / "cyclegan/run", capfd, image_size=48)[1]
    assert re.search(r"8 tensors left unused \(a2b/block0a", tuned(RELEASE / "cyclegan/run", capfd, blocks=0)[2])


def test_other_classes_and_none(capfd, tmp_path):
    _, fresh, _ = tuned(RELEASE / "biggan/run", capfd, max_images=40)  # 10 grey classes, from 2 in colour
    assert layers(fresh) == {"generator/embedding", "discriminator/embedding"}
    plain = gan_dist.fit(**MODELS["biggan"], conditional=False, steps=0, out=tmp_path)
    job, fresh, _ = tuned(plain, capfd, max_images=40)
    assert (
        job.settings.conditional and "generator/block8a" not in layers(fresh) and "generator/embedding" in layers(fresh)
    )


def test_colour_data_stays_colour_after_a_grey_source(capfd, tmp_path):
    job, fresh, _ = tuned(RELEASE / "dcgan/run", capfd, data=write_images(tmp_path, ["a.png"]))
    assert job.settings.channels == 3 and layers(fresh) == {"generator/to_image", "discriminator/down0"}


def test_what_cannot_work_is_refused(tmp_path, refused, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def message(source="dcgan", **settings):
        return refused(
            "train", *flags(**QUICK, **settings), *(["--init-from", RELEASE / source / "run"] if source else [])
        )

    assert "No layer of" in message(width=7)
    assert "No layer of" in message(model="cyclegan")
    assert "Give --out" in message("cyclegan")
    assert "at most 2" in message(freeze_d=3)
    assert "which the source lacks" in message(freeze_d=1, channels=3)
    assert "Give --init-from" in message(None, freeze_d=1)
    assert not list(tmp_path.iterdir())


def test_freeze_d_keeps_the_first_layers_whole_and_trains_the_rest(capfd):
    job, *_ = tuned(RELEASE / "dcgan/run", capfd, freeze_d=2)
    before = read(job.state.weights)
    take_steps(job, 2)
    still = set(before) - set(differing(before, read(job.state.weights)))
    assert still == {name for name in before if name.startswith("network/discriminator/down")}


@pytest.mark.slow
def test_a_run_with_frozen_layers_resumes(tmp_path):
    settings = TINY | dict(init_from=RELEASE / "dcgan-penalties/run", freeze_d=1, steps=2, width=2, eager=True)
    whole = gan_dist.fit(**settings, out=tmp_path / "whole")
    gan_dist.fit(**settings, stop_at=1, out=tmp_path / "paused")
    assert not differing(
        tensors(gan_dist.fit(precision="float32", eager=True, out=tmp_path / "paused")), tensors(whole)
    )
    assert not differing(
        *(tensors(run, prefix="network/discriminator/down0") for run in (whole, settings["init_from"]))
    )
