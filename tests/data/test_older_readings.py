"""A run of 1.0.0 goes on with the mended reading of its data, and is told so once."""

import dataclasses

import numpy as np
import pytest
from helpers import TINY, job_for
from scenes import PIX, photo, ramp, save

import gan_dist
from gan_dist.data import domains
from gan_dist.run_storage import checkpoint
from gan_dist.run_storage.folder import RunFolder

pytestmark = pytest.mark.usefixtures("no_report")
PHOTOS = np.array([photo(i, 16, 16) for i in range(12)])
QUICK = TINY | dict(eager=True, sample_every=0, batch_size=4)


def as_in_1_0_0(run, **stored):
    """Without the settings that it lacked, and with `stored` in place of the flags that imitated its reading."""
    (run / "config.toml").unlink()
    (path,) = RunFolder(run).checkpoints().values()
    found = checkpoint.load(path)
    settings = {name: value for name, value in found.record.settings.items() if name not in ("clip_values", "sides")}
    RunFolder(run).save(dataclasses.replace(found.record, settings=settings | stored), found.tensors)
    return run


def test_what_was_held_out_is_no_longer_trained_on(tmp_path, capfd):
    data = save(save(tmp_path / "data", "{}.png", PHOTOS[:8]), "test/{}.png", PHOTOS[8:])
    run = as_in_1_0_0(gan_dist.fit(**QUICK, data=data, split="all", steps=1, out=tmp_path / "run"), split=None)
    assert gan_dist.load(run).evaluate(count=8)["protocol"]["real"]["count"] == 8
    for steps, is_told in ((2, True), (3, False)):
        capfd.readouterr()
        assert gan_dist.load(gan_dist.fit(out=run, steps=steps, eager=True)).step == steps
        said = capfd.readouterr()
        assert "8 images" in said.out and ("misread" in said.err) == is_told


def test_other_data_is_still_refused(tmp_path):
    data = save(tmp_path / "data", "{}.png", PHOTOS)
    run = as_in_1_0_0(gan_dist.fit(**QUICK, data=data, steps=1, out=tmp_path / "run"))
    save(data, "{}.png", 255 - PHOTOS[:1])
    with pytest.raises(gan_dist.UsageError, match="other data"):
        gan_dist.fit(out=run, steps=2)


def test_a_run_whose_classes_were_lost_draws_and_names_init_from(tmp_path):
    data = save(save(save(tmp_path / "data", "cat/{}.png", PHOTOS[:6]), "dog/{}.png", PHOTOS[6:]), "z.png", PHOTOS[:1])
    flat = save(tmp_path / "flat", "{}.png", PHOTOS)
    run = as_in_1_0_0(gan_dist.fit(**QUICK, data=flat, steps=1, out=tmp_path / "run"), data=str(data))
    assert len(gan_dist.load(run).generate(2)) == 2
    with pytest.raises(gan_dist.UsageError, match=r"2 classes in place of 0.*--init-from"):
        gan_dist.fit(out=run, steps=2)


def test_a_run_keeps_the_direction_that_the_alphabet_gave_it(tmp_path):
    data, other = (
        save(save(tmp_path / name, "input/{}.png", images), "gt/{}.png", 255 - images)
        for name, images in dict(data=PHOTOS[:9], other=PHOTOS[::-1]).items()
    )
    run = as_in_1_0_0(gan_dist.fit(**PIX, data=data, direction="a2b", steps=1, out=tmp_path / "run"))
    job = job_for(model="pix2pix", out=run, steps=2, test_data=other)
    np.testing.assert_array_equal(job.datasets[0].pixels, 255 - PHOTOS[:9])
    assert [side.part for side in domains.open_domains(job.state.model, job.settings, True)] == ["gt", "input"]


@pytest.mark.parametrize(("window", "clips"), [((), False), ((0, 4095), False), ((0, 1000), True)])
def test_a_window_of_values_still_clips(window, clips, tmp_path):
    data = save(tmp_path / "data", "{}.png", [ramp(0, 4095, turns) for turns in range(4)])
    run = gan_dist.fit(**PIX, data_a=data, data_b=data, value_range=window, steps=0, out=tmp_path / "run")
    assert gan_dist.load(as_in_1_0_0(run)).settings.clip_values == clips
