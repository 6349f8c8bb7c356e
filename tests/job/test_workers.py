"""Any number of workers: fitting the batch, resuming in smaller groups, and --workers."""

import shutil
import signal
import sys

import numpy as np
import pytest
from helpers import (
    PROGRAMS,
    ROOT,
    TINY,
    differing,
    flags,
    metrics,
    processes_of,
    settings_of,
    started,
    tensors,
    wait_until,
)

import gan_dist
from gan_dist.protocol import registry
from gan_dist.settings.batching import check_workers
from gan_dist.settings.files import read_config

pytestmark = pytest.mark.cpu


@pytest.mark.parametrize("name", registry.built_in())
def test_every_preset_has_a_group_for_every_worker(name):
    model = registry.find(name)
    for preset in model.presets:
        alone = settings_of(name, preset=preset)
        for workers in (1, 2, 3, 4, 6, 8, 12, 16):
            s = settings_of(name, workers, preset=preset)
            if alone.batch_size // alone.group_size >= workers:
                assert s == alone
            else:
                assert s.batch_size == workers * s.group_size >= alone.batch_size
                assert min(4, alone.group_size) <= s.group_size <= alone.group_size


def test_the_plan_says_what_was_fitted_and_given_values_stay(tmp_path, command, refused):
    words = ["train", "--workers", 8, "--dry-run", "--max-images", 9, "--out", tmp_path / "run"]
    text = command(*words)[1]
    assert "8 on 1 host" in text and "64, as 8 groups of 8" in text and "fitted to 8 workers" in text
    assert "pass --group-size 8" in refused(*words, "--batch-size", 64)
    assert "--batch-size 128" in refused(*words, "--group-size", 16)
    assert not list(tmp_path.iterdir())


def test_too_many_workers_are_offered_values_that_work():
    with pytest.raises(gan_dist.UsageError, match=r"at most 4 workers.*--batch-size 96 .*--group-size 8"):
        check_workers(64, 16, 6)
    with pytest.raises(gan_dist.UsageError, match=r"workers, or pass --group-size 3, after which .* 3 at a time"):
        check_workers(24, 6, 6, resuming=True)  # 4 would fit, and does not divide 6
    for sound in ((96, 16), (64, 8), (24, 3)):
        check_workers(*sound, 6)


@pytest.mark.slow
def test_a_run_goes_on_in_smaller_groups_with_all_of_its_pool(tmp_path, command, refused):
    run = shutil.copytree(ROOT / "tests/fixtures/release-1/cyclegan/run", tmp_path / "run")
    assert "pass --group-size 1, after which" in refused("train", "--workers", 4, "--dry-run", "--out", run)
    before = tensors(run)["state/pool_a/images/rows"].reshape(6, -1)
    status, text = command("train", "--group-size", 1, "--stop-at", 5, "--eager", "--out", run)
    assert status == 0 and "see 1 at a time instead of 2" in text
    assert read_config(run / "config.toml")["group_size"] == 1
    after = tensors(run)
    assert after["state/pool_a/counts/rows"].tolist() == [1, 2, 1, 2]
    rows = after["state/pool_a/images/rows"].reshape(8, -1)
    assert sum(any(np.array_equal(old, row) for row in rows) for old in before) >= 2  # the step swapped up to 4
    assert command("train", "--workers", 4, "--dry-run", "--out", run)[0] == 0


def test_the_parts_of_a_group_start_with_its_row():
    state = gan_dist.nn.GroupState(4)
    state.regroup({"rows": np.array([1, 2], np.float32)})
    assert state.rows.numpy().tolist() == [1, 1, 2, 2]


@pytest.mark.slow
def test_one_rank_repeats_a_fitted_run_from_its_file(tmp_path):
    given = {name: value for name, value in TINY.items() if name not in ("batch_size", "group_size")}
    given["eager"] = True
    run = gan_dist.fit(**given, workers=5, steps=2, bitwise=True, augment=("color", "cutout"), out=tmp_path / "five")
    assert [read_config(run / "config.toml")[name] for name in ("batch_size", "group_size")] == [70, 14]
    again = gan_dist.fit(config=run / "config.toml", eager=True, out=tmp_path / "one")
    assert not differing(tensors(run), tensors(again))


@pytest.mark.slow
def test_ctrl_c_saves_the_ranks_that_train_started(tmp_path):
    settings = dict(model=PROGRAMS / "faulty_gan.py", workers=2, steps=10**7, log_every=5, out=tmp_path / "run")
    log = tmp_path / "job.log"
    with started([sys.executable, "-m", "gan_dist.train", *flags(**settings)], log) as job:
        wait_until(lambda: metrics(tmp_path / "run"), 120, log)
        job.send_signal(signal.SIGINT)
        assert job.wait(60) == 75
        wait_until(lambda: not processes_of(log), 30, log)
    assert "2 on 1 host" in log.read_text()
    assert log.read_text().endswith(f"gan-dist report {tmp_path / 'run'}\n")  # and no complaint from the launcher
    assert gan_dist.load(tmp_path / "run").step == metrics(tmp_path / "run")[-1]["step"]


def test_workers_and_a_launcher_must_agree(monkeypatch, refused):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "1")
    monkeypatch.setenv("SLURM_PROCID", "0")
    assert "srun started 1" in refused("train", "--workers", 2)
