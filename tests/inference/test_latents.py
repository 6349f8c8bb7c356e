"""Latents in and out: seeds, files, edits, walks and projection."""

import io
import pickle

import numpy as np
import pytest
from helpers import MODELS, ROOT, write_resnet
from PIL import Image, ImageSequence
from scenes import photo, save

import gan_dist
from gan_dist.inference.options import parse_seeds

pytestmark = pytest.mark.usefixtures("no_report")
OFFICIAL = ROOT / "tests/fixtures/official"
STYLED = OFFICIAL / "stylegan2-32.pkl"


def picture(path):
    return np.atleast_3d(np.asarray(Image.open(path)))


def psnr(one, other):
    return 10 * np.log10(255**2 / max(np.mean((one.astype(float) - other) ** 2), 1e-6))


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """It has z alone."""
    return gan_dist.fit(**MODELS["dcgan"], steps=30, out=tmp_path_factory.mktemp("plain"))


@pytest.fixture(scope="module")
def classy(tmp_path_factory):
    """It has z and classes."""
    return gan_dist.fit(**MODELS["biggan"], steps=0, out=tmp_path_factory.mktemp("classy"))


@pytest.fixture
def draw(command, tmp_path):
    def run(*words, out="out"):
        status, text = command("generate", *words, "--out", tmp_path / out)
        assert status == 0, text
        return {path.stem: picture(path) for path in sorted((tmp_path / out).glob("*.png"))}

    return run


def test_a_list_of_seeds_draws_what_each_draws_alone(plain, draw):
    assert parse_seeds("17, 3,40-42") == [17, 3, 40, 41, 42]
    run, drawn = gan_dist.load(plain), draw(plain, "--seeds", "17,3,40-42")
    assert list(drawn) == [f"seed-{seed:06d}" for seed in (3, 17, 40, 41, 42)]
    np.testing.assert_array_equal(run.generate(seed=[17, 3]), [run.generate(seed=seed)[0] for seed in (17, 3)])
    np.testing.assert_array_equal(run.generate(seed=np.array([3, 17, 40, 41, 42])), list(drawn.values()))
    for wrong in (dict(seed=[]), dict(seed=[1, -1]), dict(seed=[1.5]), dict(count=3, seed=[1, 2])):
        with pytest.raises(gan_dist.UsageError):
            run.generate(**wrong)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--seeds 5-3", "rising ranges"),
        ("--seeds 1,,2", "rising ranges"),
        ("--seeds 0-99999999", "in parts"),
        ("--seeds 1 --count 2", "take the place of"),
        ("--edit 3", "as in 3:+2.0"),
        ("--edit 8:1", "has 0 to 7"),
        ("--edit 0:1000", "at most 100"),
        ("--latents absent.npy", "does not exist"),
        ("--video walk.txt", "must end in"),
    ],
)
def test_mistakes_are_named(plain, refused, tmp_path, words, message):
    assert message in refused("generate", plain, *words.split(), "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_z_is_read_as_people_save_it(plain, draw, tmp_path):
    run = gan_dist.load(plain)
    z, wanted = run.latents(3, seed=5)["z"], run.generate(3, seed=5)
    np.save(tmp_path / "a.npy", z.astype(np.float64))
    np.savez(tmp_path / "b.npz", z)
    np.savez_compressed(tmp_path / "c.npz", z=z[:, :, None, None], seeds=[5, 6, 7])
    for name in ("a.npy", "b.npz", "c.npz"):
        np.testing.assert_array_equal(list(draw(plain, "--latents", tmp_path / name, out=name[0]).values()), wanted)
    np.testing.assert_array_equal(run.generate(latents=z[1].tolist()), wanted[1:2])
    np.testing.assert_array_equal(run.generate(latents=tmp_path / "a.npy"), wanted)


class Trap:
    def __reduce__(self):
        return pytest.fail, ("a pickle was run",)


def test_files_that_hold_no_latents_are_refused(plain, refused, tmp_path):
    def why(name):
        return refused("generate", plain, "--latents", tmp_path / name, "--out", tmp_path / "out")

    (tmp_path / "pickled.npy").write_bytes(pickle.dumps(Trap()))
    np.savez(tmp_path / "objects.npz", z=np.array([Trap()]))
    np.save(tmp_path / "long.npy", np.zeros((2, 9)))
    np.save(tmp_path / "nan.npy", np.full(8, np.nan))
    np.savez(tmp_path / "w.npz", w=np.zeros((1, 4, 8)))
    np.savez(tmp_path / "two.npz", a=np.zeros(8), b=np.zeros(8))
    assert "holds no latents" in why("pickled.npy") and "file of numbers" in why("objects.npz")
    assert "[count, 8]" in why("long.npy") and "finite" in why("nan.npy")
    assert "it has no w" in why("w.npz") and "under the key z or w" in why("two.npz")


def test_the_official_projectors_file_draws_the_official_picture(draw, refused, tmp_path):
    run = gan_dist.load(STYLED)
    styles, wanted = run.latents(2, seed=1, truncation=0.5)["w"], run.generate(2, seed=1, truncation=0.5)
    for folder, one in zip("ab", styles, strict=True):
        (tmp_path / folder).mkdir()
        np.savez(tmp_path / folder / "projected_w.npz", w=one[None])
    drawn = draw(STYLED, "--latents", f"{tmp_path / 'a'},{tmp_path / 'b/projected_w.npz'}")
    np.testing.assert_array_equal([drawn["latent-projected_w"], drawn["latent-projected_w-2"]], wanted)
    np.testing.assert_array_equal(run.generate(latents={"w": styles[:, 0]}), wanted)
    mixed = np.concatenate([styles[:1, :3], styles[1:, 3:]], axis=1)
    assert all(psnr(run.generate(latents=mixed)[0], one) < 40 for one in wanted)
    np.save(tmp_path / "layers.npy", styles[0])
    assert "one w for each layer" in refused("generate", STYLED, "--latents", tmp_path / "layers.npy")


def test_a_saved_latent_keeps_its_class_its_truncation_and_its_edit(classy, draw, tmp_path):
    first = draw(classy, "--seeds", "3,14", "--truncation", 0.5, "--edit", "1:+2", "--save-latents", out="first")
    again = draw(classy, "--latents", tmp_path / "first", out="again")
    np.testing.assert_array_equal(list(first.values()), list(again.values()))
    assert np.load(tmp_path / "first/seed-000014.npz")["label"] == [4]


@pytest.mark.parametrize("kind", ["z", "w"])
def test_the_first_directions_change_most_and_an_edit_shows_its_row(kind, plain, command, draw, tmp_path):
    run = gan_dist.load(path := plain if kind == "z" else STYLED)
    assert command("directions", path, "--count", 3, "--seed", 2, "--out", tmp_path / "sheet.png")[0] == 0
    (edited,) = draw(path, "--seeds", 2, "--edit", "1:+3").values()
    np.testing.assert_array_equal(edited, run.generate(seed=2, edit={1: 3.0})[0])
    cell = np.repeat(np.repeat(edited, zoom := -(-48 // len(edited)), 0), zoom, 1)
    sheet, pitch = picture(tmp_path / "sheet.png"), len(cell) + 2
    np.testing.assert_array_equal(sheet[-2 * pitch : -pitch - 2, -pitch:-2, : cell.shape[2]], cell)
    last = run.latents()[kind].shape[-1] - 1
    first, least = (psnr(run.generate(8), run.generate(8, edit={number: 2.0})) for number in (0, last))
    assert first < least


@pytest.mark.parametrize("kind", ["z", "w", "classes"])
def test_a_walk_passes_through_its_keys_and_closes_without_a_jump(kind, plain, classy):
    from gan_dist.inference.interpolation import interpolate
    from gan_dist.inference.trained import open_trained

    run = open_trained({"z": plain, "w": STYLED, "classes": classy}[kind])
    keys = [run.settled(run.of_seed(seed)) for seed in (7, 2, 30)]
    frames = np.array(list(interpolate(run, keys, 32)), float)
    np.testing.assert_array_equal(frames[::32], [run.draw(key) for key in keys])
    fine, coarse = (
        np.abs(some - np.roll(some, 1, axis=0)).mean(axis=(1, 2, 3)).max() for some in (frames, frames[::4])
    )
    assert 0 < fine < 0.5 * coarse  # a jump would be as large with four times the frames


def test_the_animation_follows_the_order_of_the_seeds(plain, draw, tmp_path):
    drawn = draw(plain, "--seeds", "9,4", "--interpolate", "--frames", 3)
    gif = Image.open(io.BytesIO((tmp_path / "out/interpolation.gif").read_bytes()))
    frames = [np.asarray(frame.convert("L"))[..., None] for frame in ImageSequence.Iterator(gif)]
    np.testing.assert_array_equal(frames[::3], [drawn["seed-000009"], drawn["seed-000004"]])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["z", "w"])
def test_a_drawn_picture_is_found_again_and_its_file_draws_the_result(kind, plain, command, draw, tmp_path):
    path, backbone = (plain, "none") if kind == "z" else (STYLED, write_resnet(tmp_path / "net.safetensors"))
    wanted = draw(path, "--seeds", "1000,1001,1002", out="images")
    (tmp_path / "images/broken.png").write_bytes(b"\x89PNG")
    words = ["project", path, tmp_path / "images", "--steps", 200, "--batch-size", 2, "--backbone", backbone]
    status, text = command(*words, "--out", tmp_path / "found")
    assert status == 1 and "3 written" in text and "1 failed" in text and "PSNR" in text
    again = draw(path, "--latents", tmp_path / "found", out="again")
    for name, image in wanted.items():
        np.testing.assert_array_equal(again[f"latent-{name}"], picture(tmp_path / f"found/{name}.png"))
        assert psnr(again[f"latent-{name}"], image) > 25
    (tmp_path / "found/seed-001001.npz").unlink()
    assert "1 written" in (text := command(*words, "--out", tmp_path / "found")[1]) and "2 already there" in text


def test_project_leaves_a_file_of_somebody_elses_and_the_library_takes_arrays(plain, command, tmp_path):
    save(tmp_path / "in", "a.png", [photo(0, 40, 30)])
    (tmp_path / "out").mkdir()
    np.savez(tmp_path / "out/a.npz", mine=1)
    status, text = command("project", plain, tmp_path / "in", "--backbone", "none", "--out", tmp_path / "out")
    assert status == 1 and "in the way" in text and list(np.load(tmp_path / "out/a.npz")) == ["mine"]
    run = gan_dist.load(plain)
    found = run.project(wanted := run.generate(seed=[5000]), steps=100, backbone="none")
    assert psnr(run.generate(latents=found), wanted) > 30
    with pytest.raises(gan_dist.UsageError, match="16x16"):
        run.project([photo(0, 40, 30)], backbone="none")
