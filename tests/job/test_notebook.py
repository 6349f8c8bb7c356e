"""`fit` from a program or a notebook, and progress under a launcher."""

import contextlib
import os
import re
import subprocess
from types import SimpleNamespace

import nbclient
import nbformat
import numpy as np
import pytest
from helpers import PROGRAMS, ROOT, TINY, flags, metrics, noise, on_ranks

import gan_dist
from gan_dist import console


@pytest.mark.callback_fails
def test_fit_takes_arrays_and_callbacks_and_a_run_scores_itself(tmp_path, capfd):
    class Recorder(gan_dist.Callback):
        lines, samples = [], []

        def on_log(self, step, values):
            self.lines.append(values)

        def on_sample(self, step, path):
            self.samples.append((step, path.exists()))
            raise RuntimeError("the test's own fault")

    images, settings = noise(0, 6, 16, 16), TINY | dict(steps=2, log_every=1, eval_every=2, eager=True, out=tmp_path)
    gan_dist.fit(data=images, labels=list("abcabc"), stop_at=1, callbacks=[Recorder()], **settings)
    run = gan_dist.load(gan_dist.fit(data=(images, list("abcabc")), callbacks=[Recorder()], eval_count=6, **settings))
    assert (
        Recorder.lines == metrics(tmp_path) and Recorder.samples == [(1, True), (2, True)] and run.classes == [*"abc"]
    )
    out, err = capfd.readouterr()
    assert "the callback Recorder failed" in err and re.search(r"step 2: fd-builtin .* 6 against 6 images", out)
    assert run.evaluate(count=6)["fd"] == pytest.approx(metrics(tmp_path)[-1]["eval/builtin/fd"], rel=1e-4)
    assert run.evaluate(images[:4], count=6)["protocol"]["real"]["count"] == 4
    assert "dcgan, 16x16x1, at step 2" in repr(run) and "<img" in run._repr_html_()
    with pytest.raises(gan_dist.UsageError, match="one size"):
        gan_dist.fit(data=[np.ones((8, 8)), np.ones((9, 9))], out=tmp_path / "other")


INTERRUPTED = """
import os, signal
class Interrupt(gan_dist.Callback):
    def on_log(self, step, values):
        if step == 400:
            os.kill(os.getpid(), signal.SIGINT)
try:
    gan_dist.fit(callbacks=[Interrupt()], out=folder)
except KeyboardInterrupt:
    print("saved at", gan_dist.load(folder).step)
"""


@pytest.mark.cpu
@pytest.mark.slow
def test_the_notebook_of_the_docs_runs_and_an_interrupt_saves(tmp_path):
    notebook = nbformat.read(ROOT / "examples/notebook.ipynb", 4)
    (training,) = (cell for cell in notebook.cells if "data=images," in cell.source)
    training.source = training.source.replace("data=images,", "data=images, width=4,")
    notebook.cells[-1].source = notebook.cells[-1].source.replace("count=1000", "count=100")
    notebook.cells.append(nbformat.v4.new_code_cell(INTERRUPTED))
    nbclient.NotebookClient(notebook, timeout=900, resources={"metadata": {"path": tmp_path}}).execute()
    _, _, trained, again, shown, scored, interrupted = (cell.outputs for cell in notebook.cells if "outputs" in cell)
    displays = [output.data for output in trained if output.output_type == "display_data"]
    assert len(displays) == 2 and 'value="300"' in displays[0]["text/html"] and "image/png" in displays[1]
    printed = "".join(output.get("text", "") for output in trained)
    assert "2 on 1 host" in printed and "training [" not in printed
    assert list(eval(again[-1].data["text/plain"])) == list(range(50, 351, 50))
    assert "<img" in shown[-1].data["text/html"] and "recall" in scored[-1].data["text/plain"]
    assert "saved at 401" in interrupted[-1].text


@pytest.mark.cpu
@pytest.mark.slow
def test_under_horovodrun_a_terminal_gets_one_live_line(tmp_path):
    terminal, line = os.openpty()
    words = flags(model=PROGRAMS / "faulty_gan.py", fault="slow", steps=120, log_every=5, out=tmp_path)
    shown = b""
    with subprocess.Popen(
        ["timeout", "-k", "5", "300", *map(str, on_ranks(2, "-m", "gan_dist.train", *words))],
        stdin=subprocess.DEVNULL,
        stdout=line,
        stderr=line,
        env=os.environ | {"TERM": "xterm"},
    ) as job:
        os.close(line)
        with contextlib.suppress(OSError):
            while block := os.read(terminal, 2**16):
                shown += block
    os.close(terminal)
    assert job.returncode == 0 and b"<stdout>: training" not in shown
    redrawn = rb"\r\x1b\[Ktraining \[[#-]+\] \d+/120 .{5,20} left  \d+ images/s  d [^\r\n]*(?=\r\x1b)"
    assert len(re.findall(redrawn, shown)) > 2


@pytest.mark.parametrize(("minutes", "left"), [(None, "0:16:20 left"), (3, "0:02:20 left"), (0.5, "0:00:00 left")])
def test_the_time_left_keeps_to_the_minutes_given(monkeypatch, minutes, left):
    monkeypatch.setattr(console, "time", SimpleNamespace(monotonic=iter([0, 30, 40]).__next__))
    pace = console.Pace(100, minutes)
    assert [pace.left(1), pace.left(2)] == ["-:--:-- left", left]


def test_the_time_left_follows_a_run_that_has_become_slower(monkeypatch):
    times = [0, *range(600), *range(600, 900, 10)]
    monkeypatch.setattr(console, "time", SimpleNamespace(monotonic=iter(times).__next__))
    pace = console.Pace(689)
    estimates = [pace.left(done) for done in range(630)]
    assert (estimates[599], estimates[629]) == ("0:01:30 left", "0:10:00 left")


def test_the_help_begins_with_ten_settings(command):
    first = command("train", "--help")[1].partition("most used:\n")[2].partition("\n\n")[0]
    assert len(re.findall(r"^  --", first, re.MULTILINE)) == 10 and "--data " in first
    assert ["--l1-weight" in command("train", "--model", name, "--help")[1] for name in ("pix2pix", "dcgan")] == [
        True,
        False,
    ]
