"""A good checkpoint is never traded for a ruined one."""

import pytest
from helpers import TINY, differing, tensors

import gan_dist
from gan_dist.errors import Failure
from gan_dist.protocol import registry
from gan_dist.run_storage.folder import RunFolder

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_report")]
SETTINGS = TINY | dict(batch_size=2, bitwise=True)
SETTINGS |= dict(steps=100, checkpoint_every=10, keep_checkpoints=1, sample_every=0)


def model(ruin_at=None):
    class Ruined(registry.find("dcgan")):
        def rate(self, progress):
            return 1e30 if round(100 * progress) == ruin_at else 1.0

    return Ruined


def steps(run):
    return list(RunFolder(run).checkpoints())


@pytest.mark.parametrize("updates", ["alternating", "simultaneous"])
def test_a_run_that_diverges_resumes_from_its_last_sound_checkpoint(tmp_path, capfd, updates):
    settings = SETTINGS | dict(updates=updates, out=tmp_path / "run")
    for _ in range(2):
        with pytest.raises(Failure, match=r"last good checkpoint is \S+step-00000040.* resumes from step 40"):
            gan_dist.fit(model(49), **settings)
        assert steps(tmp_path / "run") == [40]
    assert "resuming at 40" in capfd.readouterr().out
    # Alternating, only D is ruined and step 50 is still finite. Otherwise it is never written.
    assert (tmp_path / "run/checkpoints/step-00000050.diverged").exists() == (updates == "alternating")
    mended, unbroken = (gan_dist.fit(model(), **settings | dict(out=tmp_path / out)) for out in ("run", "other"))
    assert steps(mended) == [100] and not differing(tensors(mended), tensors(unbroken))


def test_a_pause_at_the_ruined_step_keeps_the_one_before(tmp_path, capfd):
    gan_dist.fit(model(49), **SETTINGS, updates="alternating", stop_at=50, out=tmp_path)
    assert steps(tmp_path) == [40, 50] and "the checkpoint of step 40 stays" in capfd.readouterr().err
    (tmp_path / ".sound").unlink()  # as an earlier release left it
    with pytest.raises(Failure, match="resumes from step 40"):
        gan_dist.fit(model(49), **SETTINGS, out=tmp_path)
    assert steps(tmp_path) == [40]


def test_without_a_sound_checkpoint_the_same_command_starts_again(tmp_path):
    with pytest.raises(Failure, match="starts again"):
        gan_dist.fit(model(9), **SETTINGS | dict(sample_every=10), out=tmp_path)
    assert not steps(tmp_path) and steps(gan_dist.fit(model(), **SETTINGS, stop_at=3, out=tmp_path)) == [3]
    with pytest.raises(Failure, match=r"oldest checkpoint .* resumes from step 3"):
        gan_dist.fit(model(3), **SETTINGS, out=tmp_path)
    assert steps(tmp_path) == [3]
