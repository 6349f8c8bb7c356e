"""A run is fitted into the memory that there is."""

import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
from helpers import TINY, settings_of, tensors, vector

import gan_dist
from gan_dist.job import estimate, planning
from gan_dist.protocol import registry
from gan_dist.protocol.building import completed
from gan_dist.protocol.invariance import spare_copy
from gan_dist.runtime import devices, hardware

pytestmark = [pytest.mark.usefixtures("no_report"), pytest.mark.cpu, pytest.mark.as_shipped]
WIDE = TINY | dict(image_size=64, width=8, batch_size=64, group_size=8, steps=1, sample_every=0)


@pytest.fixture
def plan(monkeypatch, capfd, tmp_path):
    """Train in so many MiB, of which a process takes none by itself. Gives the run, its estimate and its plan."""

    def fit(mebibytes, out="run", **settings):
        monkeypatch.setattr(estimate, "_PROCESS", 0)
        monkeypatch.setattr(estimate, "_LIBRARIES", 0)
        monkeypatch.setattr(hardware, "memory", lambda: mebibytes * 2**20)
        found, plain = [], planning._check
        with monkeypatch.context() as patch:
            patch.setattr(planning, "_check", lambda job, fit: found.append(fit) or plain(job, fit))
            run = gan_dist.fit(**WIDE | settings, out=tmp_path / out)
        return run, found[0].estimates[0].total / 2**20, capfd.readouterr().out

    return fit


@pytest.mark.slow
def test_a_batch_that_does_not_fit_is_taken_in_passes_with_the_same_result(plan):
    whole, needed, text = plan(10_000, "whole")
    assert "--micro-batch" not in text and re.search(r"memory +about [\d.]+ GiB of the host's 9.8", text)
    cut, less, text = plan(needed, "cut")
    assert re.search("--micro-batch (8|16|32), to fit in memory", text) and less <= 2 / 3 * needed
    one, other = (vector(tensors(run), "momentum") for run in (whole, cut))
    assert np.linalg.norm(one - other) < 1e-3 * np.linalg.norm(one)
    assert "micro_batch" not in (cut / "config.toml").read_text()
    assert "--micro-batch" not in plan(needed + 1, "given", micro_batch=64, dry_run=True)[2]
    with pytest.raises(gan_dist.UsageError, match=r"64 samples at once, this needs about .* smaller --micro-batch"):
        plan(needed - 1, "given", micro_batch=64)


@pytest.mark.slow
def test_only_a_new_run_that_names_no_group_size_gets_smaller_groups(plan, tmp_path):
    stored, needed, _ = plan(10_000, batch_size=16, group_size=16)
    shutil.copytree(stored, tmp_path / "copy")
    _, needed, _ = plan(10_000, "default", group_size=None, micro_batch=16, dry_run=True)
    run, less, text = plan(1.2 * needed, "new", group_size=None)
    assert "groups of 16 would not fit" in text and less <= 2 / 3 * 1.2 * needed
    assert gan_dist.load(run).settings.group_size in (2, 4, 8) and gan_dist.load(run).settings.batch_size == 64
    for out, group_size in (("copy", None), ("named", 16)):
        with pytest.raises(gan_dist.UsageError, match="smaller --group-size"):
            plan(0.7 * needed, out, batch_size=16, group_size=group_size, steps=2)
    assert not (tmp_path / "named").exists()


def test_smaller_groups_keep_the_batch_that_was_fitted_to_the_workers(plan):
    many = dict(model="stylegan2", width=None, batch_size=None, group_size=None, workers=6, dry_run=True)
    many |= dict(most_width=4, lazy_every=1, path_weight=0, augment="none")
    _, needed, text = plan(10_000, **many)
    assert "24, as 6 groups of 4" in text and re.search("24, as (8|12) groups", plan(1.2 * needed, **many)[2])


def test_planning_runs_no_code_that_training_would_not(plan):
    class Staged(registry.find("dcgan")):
        def stage(self, progress):
            return int(2 * progress)

        def phases(self, stage):
            return [super().phases(0), super().phases(0)][stage]

        def g_loss(self, forward):
            return super().g_loss(forward) if not self.settings.eager or forward.fakes.numpy().size else {}

    small = dict(model=Staged, image_size=16, batch_size=8, steps=4, dry_run=True)
    assert "not planned" in plan(10_000, **small, eager=True)[2] and "not planned" not in plan(10_000, **small)[2]


def test_a_users_large_model_is_probed_on_small_images():
    stylegan2, dcgan = (settings_of(name, image_size=256, channels=3) for name in ("stylegan2", "dcgan"))
    small = spare_copy(model := registry.find("stylegan2"), completed(model, stylegan2, 0, False), 0).settings
    assert (small.image_size, small.group_size) == (64, 2)

    class Fixed(registry.find("dcgan")):
        def generator(self):
            assert self.settings.image_size >= 128
            return super().generator()

    assert spare_copy(Fixed, completed(Fixed, replace(dcgan, width=1), 0, False), 0).settings.image_size == 128


def test_the_demo_is_left_as_it_is_on_a_host_that_its_processes_nearly_fill(monkeypatch, command, tmp_path):
    monkeypatch.setenv("GAN_DIST_MEMORY", "2.5")
    status, text = command("train", "--workers", 4, "--max-images", 9, "--dry-run", "--out", tmp_path)
    assert status == 0 and "as 4 groups of 16" in text and "would not fit" not in text


def test_the_plan_counts_every_rank_of_the_host_and_the_scores(plan):
    one, four = (plan(10_000, workers=workers, micro_batch=8, dry_run=True)[1] for workers in (1, 4))
    assert 2 * one < four < 4 * one < 4 * plan(10_000, micro_batch=8, eval_every=1, dry_run=True)[1]


@pytest.mark.slow
def test_a_growing_run_is_planned_for_its_last_stage(plan):
    growing = dict(model="style-alae", most_width=8, mapping_layers=1, image_size=32, steps=100, dry_run=True)
    assert plan(10_000, **growing)[1] > 4 * plan(10_000, **growing | dict(image_size=8))[1]


@pytest.mark.slow
def test_no_tensor_of_a_step_has_2_to_the_31_elements(plan):
    huge = dict(image_size=256, width=64, batch_size=4096, group_size=64, dry_run=True)
    assert "--micro-batch 1408," in plan(2**30, **huge)[2]  # the finest maps have 2^20 elements a sample
    with pytest.raises(gan_dist.UsageError, match=r"2\^31"):
        plan(2**30, **huge, micro_batch=2048)


def test_on_a_gpu_the_step_is_fitted_to_the_device(plan, monkeypatch):
    needed = plan(10_000, dry_run=True)[1]
    monkeypatch.setattr(
        estimate, "devices", type("Gpu", (), dict(on_gpu=lambda: True, gpu_memory=lambda: needed * 2**19))
    )
    text = plan(10_000, dry_run=True)[2]
    assert "--micro-batch" in text and "of a GPU's" in text and not devices.on_gpu()


def test_an_error_in_tracing_is_not_skipped(tmp_path):
    class Broken(registry.find("dcgan")):
        def d_loss(self, forward):
            return {"d": forward.real_logits[:1]}

    with pytest.raises(gan_dist.UsageError, match="one value a sample"):
        gan_dist.fit(Broken, **TINY, dry_run=True, out=tmp_path)


def test_the_limit_is_the_lowest_of_the_host_the_control_groups_and_the_variable(tmp_path, monkeypatch):
    (tmp_path / "cgroup").write_text("4:memory:/slurm/job\n3:cpu:/other\n0::/a/b:c\n")
    limits = {
        "memory/slurm/memory.limit_in_bytes": 7,
        "a/b:c/memory.max": "max",
        "a/memory.max": 5,
        "other/memory.max": 1,
    }
    for name, limit in limits.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{limit}\n")
    assert sorted(hardware._cgroup_limits(tmp_path / "cgroup", tmp_path)) == [5, 7]
    monkeypatch.setenv("GAN_DIST_MEMORY", "0.5")
    assert hardware.memory() == 2**29
    monkeypatch.setenv("GAN_DIST_MEMORY", "8 GB")
    with pytest.raises(gan_dist.UsageError, match="number of GiB"):
        hardware.memory()


def test_every_published_preset_is_rehearsed():
    from rehearse import CASES

    models = {name: registry.find(name) for name in registry.built_in()}
    presets = {f"{name}/{preset}" for name, model in models.items() for preset in model.presets.keys() - {"default"}}
    assert presets <= CASES.keys() and models.keys() == {name.partition("/")[0] for name in CASES}
