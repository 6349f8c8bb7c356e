"""Files from strangers: nothing in them is run, and what we cannot use gets one short message."""

import os
import pickle
import random
import zipfile

import numpy as np
import pytest
from helpers import ROOT
from official import OFFICIAL, TRANSLATORS, states, tf_generator, tf_variables, write_tf_pickle
from pickling import Global, Stored, dumps, tensor, tf_network, torch_save, write_snapshot, write_state_dict

from gan_dist.errors import UsageError
from gan_dist.pickles.files import read_state_dict
from gan_dist.run_storage.published.opening import open_weights


def message(path, content=None):
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(UsageError) as refusal:
        open_weights(path, for_training=True)
    text = str(refusal.value)
    assert str(path) in text and len(text) < len(str(path)) + 300 and "\n" not in text
    return text


def test_nothing_is_run_wherever_it_hides(tmp_path, refused):
    class Harmful:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with zipfile.ZipFile(tmp_path / "zip", "w") as archive:
        archive.writestr("a/data.pkl", pickle.dumps(Harmful(), 2))
    load = Global("torch.storage._load_from_bytes")
    contents = [
        *(pickle.dumps(Harmful(), protocol) for protocol in range(6)),
        b"(ios\nmkdir\n.",
        dumps({"G": load(torch_save(Harmful()))}),
        dumps({"G": load(pickle.dumps(Harmful()))}),
        torch_save({"model.1.weight": Harmful()}),
        (tmp_path / "zip").read_bytes(),
    ]
    for content in contents:
        assert "mkdir, and no code is run" in message(tmp_path / "a.pkl", content)
    for words in (["generate"], ["evaluate"], ["train", "--init-from"], ["export", "--format", "torch"]):
        out = [] if words == ["evaluate"] else ["--out", tmp_path / "out"]
        assert "no code is run" in refused(*words, tmp_path / "a.pkl", *out)
    assert {path.name for path in tmp_path.iterdir()} == {"a.pkl", "zip"}


@pytest.mark.parametrize(
    "content",
    [
        b"\x80\x04}" + b")" + b"\x85" * 300_000 + b"Ns.",  # hashing this key overflows the C stack
        b"\x80\x04Nr\xff\xff\xff\x7f.",  # a memo of 2 billion places
        b"\x80\x04\x8e" + (2**60).to_bytes(8, "little"),
        b"\x80\x04})q\x00" + b"h\x00\x86q\x00" * 200 + b"Ns.",  # a key of 2**200 parts
        b"\x80\x04\x82\x01.",  # the extension registry
        torch_save(
            {
                "model.1.weight": Global("torch._utils._rebuild_tensor_v2")(
                    Stored(np.zeros(1, "f4")), 0, (10**5,) * 2, (0, 0)
                )
            }
        ),
        torch_save({"model.1.weight": tensor(np.zeros(9), Stored(np.zeros(1, "f4")))}),
        dumps(tf_network({"a": np.array([None])}, {})),
    ],
    ids=lambda content: str(len(content)),
)
def test_a_small_file_cannot_take_long_or_much_memory(content, tmp_path):
    assert message(tmp_path / "a.pkl", content)


def test_a_file_cannot_ask_for_networks_larger_than_itself(tmp_path):
    state = read_state_dict(TRANSLATORS / "plain.pth") | {"model.1.weight": np.zeros((4000, 3, 7, 7), np.float32)}
    assert "model.4.weight is (4, 2, 3, 3)" in message(write_state_dict(tmp_path / "a.pth", state))


def test_other_families_are_refused_by_name(tmp_path):
    path, state, one = tmp_path / "a.pkl", states("stylegan2-32")["G_ema"], np.ones(1, np.float32)
    variables = tf_variables(state)

    def snapshot(changes, attributes=None):
        changed = {name: x for name, x in (state | changes).items() if x is not None}
        return message(write_snapshot(path, attributes, G_ema=changed))

    def old(changes, **options):
        return message(path, dumps(tf_generator(variables | changes, **options)))

    assert "StyleGAN3" in message(write_snapshot(path, G_ema={"synthesis.input.freqs": one, "mapping.w_avg": one}))
    assert "resnet or orig" in snapshot({"synthesis.b4.torgb.weight": None})
    assert "another filter" in snapshot({"synthesis.b8.resample_filter": np.eye(4, dtype=np.float32)})
    assert "'swish'" in snapshot({}, {"mapping.fc0.": {"activation": "swish"}})
    assert "synthesis.b8.attention.weight" in snapshot({"synthesis.b8.attention.weight": one})
    assert "not finite" in snapshot({"mapping.w_avg": state["mapping.w_avg"] * np.nan})
    assert "StyleGAN of 2018" in old({"synthesis/4x4/Conv/StyleMod/weight": one})
    assert "StyleGAN of 2018" in message(path, dumps((tf_network({}, {}, version=3),) * 3))
    assert "progressively" in old({"synthesis/ToRGB_lod0/weight": one})
    assert "classes" in old({"mapping/LabelConcat/weight": one})
    assert "resample_kernel" in old({}, resample_kernel=[1, 2, 1])
    assert "Progressive GAN" in message(path, dumps((Global("tfutil.Network")(),) * 3))
    assert "no generator" in message(path, torch_save({"g_ema": {}}))
    assert "no generator" in message(path, pickle.dumps([1, 2]))
    assert "is a discriminator" in message(TRANSLATORS / "cycle/latest_net_D_A.pth")


def test_a_failed_download_is_named_and_our_own_checkpoint_opens_under_any_name(tmp_path):
    assert "web page" in message(tmp_path / "a.pkl", b"<!DOCTYPE html><title>Quota exceeded</title>")
    assert "not a file of weights" in message(tmp_path / "a.pth", b"")
    assert "No such file" in message(tmp_path / "missing.pkl")
    (ours,) = (ROOT / "tests/fixtures/release-1/dcgan/run/checkpoints").iterdir()
    (tmp_path / "a.pth").write_bytes(ours.read_bytes())
    assert open_weights(tmp_path / "a.pth").record.step == 4


@pytest.fixture(params=["snapshot", "tensorflow", "zip", "old layout"])
def sound(request, tmp_path):
    """A whole file, and a place to put a spoilt one."""
    if request.param == "tensorflow":
        return write_tf_pickle(tmp_path / "a.pkl", "stylegan2-cifar").read_bytes(), tmp_path / "a.pkl"
    paths = {
        "snapshot": OFFICIAL / "stylegan2-32.pkl",
        "zip": TRANSLATORS / "colourise/latest_net_G.pth",
        "old layout": TRANSLATORS / "cycle/latest_net_G_A.pth",
    }
    return paths[request.param].read_bytes(), tmp_path / f"a{paths[request.param].suffix}"


def test_a_file_that_is_cut_short_says_so(sound):
    content, path = sound
    for length in (2, 30, *random.Random(0).sample(range(2, len(content)), 8), len(content) - 1):
        assert "cut short" in message(path, content[:length]), length


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_spoilt_file_is_refused_or_gives_tensors_of_the_same_shapes(sound):
    (content, path), rng, refusals = sound, random.Random(1), 0
    path.write_bytes(content)
    shapes = {name: x.shape for name, x in open_weights(path, for_training=True).tensors.items()}
    text = np.flatnonzero(np.convolve(np.isin(np.frombuffer(content, np.uint8), range(97, 123)), np.ones(5)) == 5)
    for _ in range(int(os.environ.get("GAN_DIST_FUZZ", 40))):
        spoilt = bytearray(content)
        for _ in range(rng.choice([1, 1, 3])):
            at = max(0, rng.choice(text) + rng.randint(-20, 20))  # near the pickle's words, and so not in its numbers
            spoilt[at : at + rng.choice([0, 1, 1, 1, 8])] = rng.randbytes(rng.choice([0, 1, 1, 1]))
        path.write_bytes(spoilt)
        try:
            found = open_weights(path, for_training=True).tensors
        except UsageError:
            refusals += bool(message(path))
        else:
            assert all(x.shape == shapes[name] and np.isfinite(x).all() for name, x in found.items())
    assert refusals > 10
