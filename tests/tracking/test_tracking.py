"""--track, with a real MLflow store and W&B's offline mode; and the table of a sweep."""

import csv
import itertools
import json
import re
import socket
import statistics
import sys
from unittest import mock

import pytest
from helpers import TINY, finish, flags, metrics

import gan_dist
from gan_dist.output.comparison import Comparison, RunView, write_table
from gan_dist.output.page import write_report
from gan_dist.run_storage.folder import RunFolder
from gan_dist.tracking import follower

SETTINGS = TINY | dict(steps=4, log_every=1, sample_every=2, eval_every=4, eval_count=8, eager=True)
READ_MLFLOW = """import json, mlflow
client = mlflow.MlflowClient()
print(json.dumps([
    dict(
        run.to_dictionary()["data"],
        status=run.info.status,
        curve=[[m.step, m.value] for m in client.get_metric_history(run.info.run_id, "loss/d")],
        samples=[file.path for file in client.list_artifacts(run.info.run_id, "samples")],
    )
    for run in client.search_runs([client.get_experiment_by_name("gan_dist").experiment_id])
]))"""


def mlflow_runs(folder):
    return json.loads(finish([sys.executable, "-c", READ_MLFLOW], folder).splitlines()[-1])


def wandb_records(path):
    """An offline run is a LevelDB log of protocol buffers, in blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pieces = path.read_bytes(), 7, b""
    while (at := at if -at % 2**15 >= 7 else at + -at % 2**15) + 7 <= len(data):
        length, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        pieces, at = pieces + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/store.db")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name.lower()))


@pytest.mark.slow
def test_a_resumed_run_continues_the_same_tracked_run(tmp_path, store, capfd):
    gan_dist.fit(**SETTINGS | dict(steps=2), track="wandb,mlflow", out="run")
    run = gan_dist.fit(**SETTINGS, out="run")
    curve = [[line["step"], line["loss/d"]] for line in metrics(run)]
    (tracked,) = mlflow_runs(tmp_path)
    assert tracked["curve"] == curve and len(curve) == 4 and tracked["status"] == "FINISHED"
    assert tracked["metrics"]["eval/builtin/fd"] == metrics(run)[-1]["eval/builtin/fd"]
    assert (tracked["params"]["width"], tracked["params"]["steps"], tracked["tags"]["resumed/steps"]) == ("4", "2", "4")
    assert tracked["samples"] == ["samples/step-00000002.png", "samples/step-00000004.png"]

    files = sorted(run.glob("tracking/wandb/offline-run-*/*.wandb"))
    records = [record for file in files for record in wandb_records(file)]
    rows = [{"/".join(i.nested_key) or i.key: json.loads(i.value_json) for i in r.history.item} for r in records]
    assert len(files) == 2 and len({record.run.run_id for record in records if record.HasField("run")}) == 1
    assert [[row["step"], row["loss/d"]] for row in rows if "loss/d" in row] == curve
    assert ("width", "4") in [(item.key, item.value_json) for record in records for item in record.config.update]
    assert len(list(run.glob("tracking/wandb/offline-run-*/files/media/images/*.png"))) == 2
    assert "wandb" not in capfd.readouterr().err


@pytest.mark.slow
def test_a_tracker_that_hangs_holds_up_no_step_and_gets_the_run_later(tmp_path, store, monkeypatch, capfd):
    with socket.create_server(("127.0.0.1", 0)) as silent, monkeypatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{silent.getsockname()[1]}")
        patch.setattr(follower, "LAST_SECONDS", 0.1)
        silent.settimeout(120)
        held = []

        class Waiting(gan_dist.Callback):
            def on_log(self, step, values):
                held.extend([] if held else [silent.accept()[0]])

        run = gan_dist.fit(**SETTINGS, track="mlflow", callbacks=[Waiting()], out="run")
        held[0].close()
    assert gan_dist.load(run).step == 4 and "mlflow has not got all of this run" in capfd.readouterr().err
    gan_dist.fit(**SETTINGS, out="run")
    assert [len(tracked["curve"]) for tracked in mlflow_runs(tmp_path)] == [4]


@pytest.mark.slow
def test_a_tracker_that_is_down_gets_one_warning_on_the_way(tmp_path, store, monkeypatch, capfd):
    class Waiting(gan_dist.Callback):
        def on_log(self, step, values):
            from helpers import wait_until

            wait_until(lambda: json.loads((tmp_path / "run/tracking/mlflow.json").read_text())["is_down"], 120)

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://user:secret@127.0.0.1:{closed.getsockname()[1]}")
        run = gan_dist.fit(**SETTINGS, track="mlflow", callbacks=[Waiting()], out="run")
    assert gan_dist.load(run).step == 4 and capfd.readouterr().err.count("mlflow is not receiving the run") == 1
    assert not any(b"secret" in path.read_bytes() for path in run.rglob("*") if path.is_file())


def follow(name, run, folder, **env):
    """Send the run as a job would that has no steps left, from this working folder."""
    finish([sys.executable, "-m", follower.__name__, name, run], run.parent, cwd=folder, env=env)


def logged(run, steps, **more):
    run.mkdir(exist_ok=True)
    (run / "tracking").mkdir(exist_ok=True)
    (run / "config.toml").write_text("width = 4")
    (run / "metrics.jsonl").write_text("".join(json.dumps({"step": n, "loss/d": n, **more}) + "\n" for n in steps))
    return run


@pytest.mark.slow
def test_mlflow_goes_on_from_another_folder_past_a_bad_name_and_after_a_deletion(tmp_path, store, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///store.db")
    (other := tmp_path / "other").mkdir()
    bad = {"loss/../x": 1, "loss/" + "y" * 300: 2}
    follow("mlflow", run := logged(tmp_path / "run", [1, 2], **bad), tmp_path)
    follow("mlflow", logged(run, [1, 2, 3], **bad), other)
    assert [tracked["curve"] for tracked in mlflow_runs(tmp_path)] == [[[1, 1], [2, 2], [3, 3]]]
    run_id = json.loads((run / "tracking/mlflow.json").read_text())["run_id"]
    finish([sys.executable, "-c", f"import mlflow; mlflow.delete_run({run_id!r})"], tmp_path)
    follow("mlflow", logged(run, [1, 2, 3, 4]), tmp_path)
    assert [len(tracked["curve"]) for tracked in mlflow_runs(tmp_path)] == [4] and not any(other.iterdir())


def test_wandb_gets_what_was_only_queued_or_only_kept_offline(tmp_path, monkeypatch):
    """W&B's server cannot run here, so its library is played: a line arrives when an online run finishes."""
    import wandb

    server = []

    def job(steps, mode, finishes=True):
        queue, offline = [], mode == "offline"
        run = mock.Mock(id="a", offline=offline, disabled=False, resumed=bool(server) and not offline, log=queue.append)
        run.finish = lambda exit_code: None if offline else server.extend(line["step"] for line in queue)
        monkeypatch.setattr(wandb, "init", lambda **_: run)
        own = follower.Follower("wandb", RunFolder(logged(tmp_path / "run", range(1, steps + 1))))
        assert own.catch_up()
        if finishes:
            own.close(failed=False)
        return [line["step"] for line in queue]

    for name in ("WANDB_DIR", "WANDB_PROJECT"):
        monkeypatch.setenv(name, "unused")
    monkeypatch.chdir(tmp_path)
    assert [job(2, "offline"), job(3, "offline"), job(4, "online")] == [[1, 2], [3], [1, 2, 3, 4]]
    assert [job(5, "online", finishes=False), job(6, "offline"), job(7, "online")] == [[5], [5, 6], [5, 6, 7]]
    assert server == list(range(1, 8))


def test_a_missing_tracker_names_its_extra(tmp_path, refused, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    assert "gan_dist[mlflow]" in refused("train", *flags(**TINY, track="mlflow", out=tmp_path / "run"))
    assert not (tmp_path / "run").exists()


def sweep():
    side = {"image_size": 8, "fingerprint": "0123", "count": 9}
    protocol = dict(features="builtin", resize="none", real=side, generated=side)
    for (data, fd), seed in itertools.product((("=cmd()", 10), ("b", 20)), range(3)):
        lines = [{"step": n, "images": 8 * n, "seconds": 60, "eval/builtin/fd": fd + n * seed**2} for n in (1, 2)]
        settings = {"seed": seed, "data": data, "width": 4}
        yield RunView(f"@{data}-{seed}", settings, lines, {}, None, "", protocols={1: protocol, 2: protocol})


def test_runs_that_differ_only_in_the_seed_are_one_row(tmp_path):
    write_report(tmp_path / "a.html", list(sweep()))
    page = (tmp_path / "a.html").read_text()
    head, *rows = (re.sub("<[^>]*>", " ", row) for row in re.findall("<tr>(.*?)</tr>", page))
    assert len(rows) == 2 and "data" in head and "width" not in head and page.count("<polygon") == 2
    assert "0, 1, 2" in rows[0] and "11.67 ± 2.1" in rows[0] and "23.33 ± 4.2" in rows[1]
    for name in ("a.csv", "a.json"):
        write_table(tmp_path / name, Comparison(list(sweep())))
    first, _ = csv.DictReader((tmp_path / "a.csv").read_text().splitlines())
    assert (first["data"], first["runs"][:2], first["count"]) == ("'=cmd()", "'@", "3")
    assert float(first["best fd deviation"]) == pytest.approx(statistics.stdev([0, 1, 4]))
    _, second = json.loads((tmp_path / "a.json").read_text())["rows"]
    assert second["settings"] == {"data": "b"} and second["results"]["last fd"]["mean"] == pytest.approx(20 + 10 / 3)


def test_the_table_replaces_only_its_own_files(tmp_path, command, refused):
    from helpers import ROOT

    words = ["report", ROOT / "tests/fixtures/release-1/dcgan/run", "--out", tmp_path / "a.html", "--table"]
    (tmp_path / "mine.csv").write_text("a,b\n")
    assert "in the way" in refused(*words, tmp_path / "mine.csv") and ".csv or .json" in refused(*words, "a.xlsx")
    assert [command(*words, tmp_path / name)[0] for name in ("a.csv", "a.csv", "a.json", "a.json")] == [0] * 4
