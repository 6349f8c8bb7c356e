import json
import os
import re
import shutil
import subprocess

import keras
import numpy as np
import pytest
import scipy.linalg
import scipy.ndimage
from helpers import MODELS, ROOT, TINY, finish, noise, on_ranks, skipped_if_offline, write_images
from scipy.spatial.distance import cdist

import gan_dist
from gan_dist.data.sources.arrays.named import SAMPLE
from gan_dist.distributed.cluster.base import Cluster
from gan_dist.metrics import distances
from gan_dist.metrics.extractors import load_extractor
from gan_dist.metrics.scorer import Scorer
from gan_dist.output.comparison import RunView
from gan_dist.output.page import write_report

METRICS = ("fd", "kid", "precision", "recall")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return gan_dist.fit(
        **TINY | dict(max_images=700),
        steps=6,
        sample_every=2,
        log_every=2,
        eval_every=3,
        eval_count=20,
        out=tmp_path_factory.mktemp("run"),
    )


def answer(text):
    (line,) = re.findall(r'\{"fd".*', text)
    return json.loads(line)


def test_the_metrics_match_their_textbook_forms():
    random = np.random.default_rng(0)
    real = random.normal(size=(700, 12)).astype(np.float32)
    fake = (random.normal(size=(600, 12)) @ (np.eye(12) + random.normal(0, 0.2, (12, 12))) + 0.3).astype(np.float32)
    a, b = np.cov(real.T), np.cov(fake.T)
    fd = np.sum((real.mean(0) - fake.mean(0)) ** 2) + np.trace(a + b - 2 * scipy.linalg.sqrtm(a @ b).real)

    def kernel(x, y):
        values = (x.astype(float) @ y.T / 12 + 1) ** 3
        return values[~np.eye(len(x), dtype=bool)].mean() if x is y else values.mean()

    def covered(points, by):
        return (cdist(points, by) <= np.sort(cdist(by, by))[:, 3]).any(axis=1).mean()

    expected = [
        fd,
        kernel(real, real) + kernel(fake, fake) - 2 * kernel(real, fake),
        covered(fake, real),
        covered(real, fake),
    ]
    found = [distances.frechet(real, fake), *distances.pairwise(real, fake, Scorer(None, Cluster())._map).values()]
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_builtin_ranks_real_images_far_above_spoilt_ones():
    sample, extractor = np.load(SAMPLE), load_extractor("builtin")
    images, labels = sample["images"][..., None], sample["labels"]
    real = images[1500:3000]
    spoilt = {
        "blurred": scipy.ndimage.gaussian_filter(real, (0, 1, 1, 0)),
        "noisy": (real + np.random.default_rng(0).normal(0, 25, real.shape)).clip(0, 255).astype(np.uint8),
        "halves swapped": np.roll(real, 14, axis=1),
        "half of the classes": images[1500:][labels[1500:] < 5][:1500],
    }
    reference = extractor(images[:1500])
    floor = distances.frechet(reference, extractor(real))
    assert all(distances.frechet(reference, extractor(other)) > 5 * floor for other in spoilt.values())


@pytest.mark.parametrize("distinct", [20, 1])
def test_twenty_images_give_finite_numbers_and_a_warning(tmp_path, command, distinct):
    np.save(tmp_path / "a.npy", noise(0, distinct, 16, 16, 3).repeat(20 // distinct, 0))
    np.save(tmp_path / "b.npy", noise(1, distinct, 16, 16, 3).repeat(20 // distinct, 0))
    status, text = command("evaluate", tmp_path / "a.npy", "--data", tmp_path / "b.npy", "--json")
    assert (
        status == 0 and f"{distinct} different" in text and np.isfinite([answer(text)[name] for name in METRICS]).all()
    )


def test_a_score_carries_its_protocol_and_the_reference_is_cached(run, command, monkeypatch):
    first = answer(command("evaluate", run, "--count", 50, "--seed", 3, "--json")[1])
    protocol = first["protocol"]
    assert set(first) == {*METRICS, "protocol", "copying", "copying_protocol"} and (
        protocol["features"],
        protocol["generated"],
    ) == (
        "builtin",
        {"seed": 3, "count": 50},
    )
    assert "64x64" in protocol["resize"] and len(protocol["real"]["fingerprint"]) == 16
    titles, features = [], Scorer._features
    monkeypatch.setattr(
        Scorer, "_features", lambda self, images, title: titles.append(title) or features(self, images, title)
    )
    text = command("evaluate", run, "--count", 50, "--seed", 3)[1]
    assert (
        titles == ["generated images"] and f"{first['fd']:.5g}" in text and "fd-builtin" in text and "FID" not in text
    )


@pytest.mark.slow
def test_two_ranks_agree_with_one(run, tmp_path, command):
    words = [run, "--count", 700, "--json"]
    shared = answer(finish(on_ranks(2, "-m", "gan_dist.evaluate", *words), tmp_path))
    os.environ["GAN_DIST_CACHE"], before = str(tmp_path), os.environ["GAN_DIST_CACHE"]
    alone = answer(command("evaluate", *words)[1])
    os.environ["GAN_DIST_CACHE"] = before
    assert [shared[name] for name in METRICS] == pytest.approx([alone[name] for name in METRICS], rel=1e-6)
    assert [shared[name] for name in ("copying", "copying_protocol")] == [alone["copying"], alone["copying_protocol"]]


@pytest.mark.slow
def test_a_users_network_gives_the_same_as_keras_and_as_onnx(run, tmp_path, command):
    import tensorflow as tf
    import tf2onnx

    model = keras.Sequential([keras.Input([12, 12, 3]), keras.layers.Conv2D(4, 5, 3), keras.layers.Flatten()])
    model.save(tmp_path / "mine.keras")
    first_axis = tf.function(lambda x: model(tf.transpose(x, [0, 2, 3, 1])))
    tf2onnx.convert.from_function(first_axis, [tf.TensorSpec([1, 3, 12, 12])], output_path=str(tmp_path / "mine.onnx"))
    one, other = (
        answer(command("evaluate", run, "--features", path, "--count", 40, "--json")[1])
        for path in tmp_path.glob("mine.*")
    )
    assert one["fd"] == pytest.approx(other["fd"], rel=1e-4) and one["protocol"]["features"] == "mine"


@pytest.mark.slow
def test_inception_uses_the_keras_cache_and_fails_early_without(tmp_path, monkeypatch, refused):
    def offline(**options):
        raise Exception("URL fetch failure")

    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    real = keras.applications.InceptionV3
    monkeypatch.setattr(keras.applications, "InceptionV3", offline)
    text = refused("train", "--eval-every", 5, "--features", "inception", "--max-images", 9, "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()
    path = re.search(r"Put them at (\S+),", text)[1]
    os.makedirs(os.path.dirname(path))
    open(path, "w").close()
    asked = []
    monkeypatch.setattr(
        keras.applications, "InceptionV3", lambda weights, **more: asked.append(weights) or real(weights=None, **more)
    )
    assert load_extractor("inception")(noise(0, 2, 16, 16, 1)).shape == (2, 2048) and asked == [path]


@pytest.mark.slow
def test_dinov2_matches_the_features_that_transformers_gave():
    from helpers import ROOT

    expected = np.load(ROOT / "tests/fixtures/dinov2-features.npy")
    with skipped_if_offline():
        extractor = load_extractor("dinov2")
    np.testing.assert_allclose(extractor(noise(0, 2, 28, 28, 3).repeat(8, 1).repeat(8, 2)), expected, atol=1e-3)


@pytest.mark.slow
def test_a_translator_is_scored_against_the_other_domain(tmp_path, command):
    run = gan_dist.fit(**MODELS["cyclegan"], steps=0, out=tmp_path)
    there, back = (
        answer(command("evaluate", run, "--direction", way, "--json")[1])["protocol"] for way in ("a2b", "b2a")
    )
    assert there["real"]["fingerprint"] == back["generated"]["translated"] != back["real"]["fingerprint"]


PROBE = """<script>addEventListener("load", () => {
  const slider = document.querySelector("input");
  const shown = () => document.querySelector(".samples img:not([hidden])").dataset.step;
  const before = shown(); slider.value = 0; slider.dispatchEvent(new Event("input"));
  document.body.textContent = "PROBE" + btoa(JSON.stringify({
    steps: [before, shown()], text: document.body.innerText, injected: document.querySelectorAll("marquee").length,
    broken: [...document.images].filter((image) => !image.naturalWidth).length,
    neighbours: document.querySelectorAll(".neighbours img").length,
    curves: document.querySelectorAll("polyline").length, fetched: performance.getEntriesByType("resource").length }));
})</script>"""


@pytest.mark.slow
def test_the_report_in_a_browser(run, tmp_path, command):
    import base64

    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not browser:
        pytest.skip("This needs Chromium on PATH, and `make test` could not fetch it.")
    other = gan_dist.fit(**TINY, seed=7, steps=2, out=tmp_path / "<marquee>$x & y")
    assert command("report", run, other, "--nearest", "--out", tmp_path / "page.html")[0] == 0
    (tmp_path / "page.html").write_text((tmp_path / "page.html").read_text() + PROBE)
    quiet = [
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
    ]
    if os.geteuid() == 0:
        quiet.append("--no-sandbox")
    quiet += [
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={tmp_path}/profile",
    ]
    page = subprocess.run(
        [browser, "--headless", *quiet, "--dump-dom", (tmp_path / "page.html").as_uri()],
        capture_output=True,
        text=True,
        timeout=120,
    )
    seen = json.loads(base64.b64decode(re.search(r"PROBE([\w+/=]+)<", page.stdout)[1]).decode("latin-1"))
    assert seen["steps"] == ["6", "2"] and (seen["injected"], seen["broken"], seen["fetched"], seen["neighbours"]) == (
        0,
        0,
        0,
        2,
    )
    assert "<marquee>$x & y" in seen["text"] and seen["curves"] == 4 + 2 * 3
    assert (
        re.search(r"seeds\s+max_images.*\s0\s+700\s.*\s7\s+40\s", seen["text"], re.DOTALL)
        and "batch_size" not in seen["text"]
    )


def test_the_report_keeps_protocols_apart_and_compares_runs_in_a_table(tmp_path):
    def view(name, scores):
        side = {"image_size": 8, "fingerprint": "0123"}
        lines = [
            dict(step=n, images=100 * n, seconds=60 * n) | {"eval/builtin/fd": fd} for n, (fd, _) in enumerate(scores)
        ]
        protocols = {
            n: dict(features="builtin", resize="none", real=side | {"count": count}, generated={"count": count})
            for n, (_, count) in enumerate(scores)
            if count
        }
        return RunView(name, {"loss": name}, lines, {}, None, "", protocols=protocols)

    write_report(tmp_path / "a.html", [view("one", [(5, 10), (3, 10), (9, 20)]), view("two", [(4, 10), (1, None)])])
    page = (tmp_path / "a.html").read_text()
    assert [section.count("<polyline") for section in page.split("<h2>Scores</h2>")[1:]] == [2, 1, 1]
    table = re.sub("<[^>]*>", " ", page.partition("<h2>Samples")[0].partition("<table>")[2]).split()
    assert "best fd, protocol 1 minutes to best, protocol 1 images to best, protocol 1" in (text := " ".join(table))
    assert "one&quot; 2 2 3 1 100 3 9 2 200 9" in text and "two&quot; 1 1 4 0 0 4 1 1 100 1" in text


@pytest.mark.parametrize(
    ("flags", "counts"), [([], (5, 5)), (["--real-count", 9], (5, 9)), (["--real-count", "all"], (5, 12))]
)
def test_the_real_side_has_a_count_of_its_own(tmp_path, command, flags, counts):
    data = write_images(tmp_path, [f"{index}.png" for index in range(12)])
    for subject in (data, ROOT / "tests/fixtures/release-1/dcgan/run"):
        text = command("evaluate", subject, "--data", data, "--count", 5, *flags, "--json")[1]
        protocol = json.loads(next(line for line in text.splitlines() if line.startswith("{")))["protocol"]
        assert (protocol["generated"]["count"], protocol["real"]["count"]) == counts
