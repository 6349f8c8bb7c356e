"""Cache XLA's compiled programs and autotuning results for GPUs, for other ranks and later runs to reuse."""

import contextlib
import importlib.metadata
import os
import shlex
import time
from pathlib import Path

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError

from gan_dist.cache import key_of
from gan_dist.errors import Failure
from gan_dist.files import cache_folder, writing
from gan_dist.install.gpus import visible_gpus

_PROGRAMS, _TUNING = "--tf_xla_persistent_cache_directory", "--xla_gpu_per_fusion_autotune_cache_dir"
_KEPT_SECONDS = 30 * 24 * 3600


def use_for_gpus() -> None:
    """Call this before TensorFlow is imported, which is when XLA reads its flags."""
    if cards := sorted({(gpu.name, gpu.driver) for gpu in visible_gpus(say=lambda message: None)}):
        use("GPU", cards)


def use(device: str, cards: object) -> None:
    """One folder per GPU model, libraries and flags, which XLA's keys omit. A cache that the user has set is kept."""
    packages = sorted(f"{one.name} {one.version}" for one in importlib.metadata.distributions())
    libraries = [name for name in packages if name.startswith(("tensorflow", "nvidia"))]
    flags = {name: os.environ.get(name, "") for name in ("TF_XLA_FLAGS", "XLA_FLAGS")}
    if _PROGRAMS in flags["TF_XLA_FLAGS"] or _TUNING in flags["XLA_FLAGS"]:
        return
    folder = cache_folder("xla").absolute() / key_of(cards, libraries, flags)
    # XLA would fail on a cache that it cannot write, so go without.
    with contextlib.suppress(Failure), writing(cache_folder("xla")):
        programs, tuning = (_writable(folder / name) for name in ("programs", "tuning"))
        _remove_spoilt(folder)
        ours = f"{_PROGRAMS}={programs} --tf_xla_persistent_cache_device_types={device}"
        os.environ["TF_XLA_FLAGS"] = f"{flags['TF_XLA_FLAGS']} {ours}".strip()
        os.environ["XLA_FLAGS"] = f"{flags['XLA_FLAGS']} {_TUNING}={tuning}".strip()


def _remove_spoilt(folder: Path) -> None:
    """Delete truncated and expired files. XLA fails on a file that a crash has truncated, and never evicts any."""
    for path in [*folder.glob("programs/*.pb"), *folder.glob("tuning/*.textproto")]:
        with contextlib.suppress(FileNotFoundError):  # another rank may be deleting the same files
            if not _is_whole(path) or time.time() - path.stat().st_mtime > _KEPT_SECONDS:
                path.unlink()


def _is_whole(path: Path) -> bool:
    data = path.read_bytes()
    if path.suffix == ".textproto":
        return data.count(b"{") == data.count(b"}") > 0
    try:
        return Empty.FromString(data).ByteSize() > 0
    except DecodeError:
        return False


def _writable(folder: Path) -> str:
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise PermissionError(folder)
    return shlex.quote(str(folder))
