"""The data sets that have a name: the bundled sample, and those in Keras's cache."""

import contextlib
import io
import os
from pathlib import Path

from gan_dist.cache import holding
from gan_dist.console import say
from gan_dist.data.sources.arrays.cifar import open_cifar
from gan_dist.data.sources.arrays.opening import open_arrays
from gan_dist.data.sources.arrays.stored import ArrayFile
from gan_dist.data.splits import Wanted
from gan_dist.data.storage.tree import of_files
from gan_dist.errors import UsageError
from gan_dist.files import cache_folder
from gan_dist.runtime.quiet import import_tensorflow

SAMPLE = Path(__file__).parents[2] / "sample" / "fashion-mnist.npz"
KERAS_FILES = {
    "mnist": "mnist.npz",
    "fashion-mnist": "fashion-mnist/train-images-idx3-ubyte.gz",
    "cifar10": "cifar-10-batches-py-target/cifar-10-batches-py/data_batch_5",
}


def open_named(name: str, wanted: Wanted) -> ArrayFile:
    """Keras downloads the data set if its cache lacks it. A cache that was filled by hand is read as it is."""
    path = Path(os.environ.get("KERAS_HOME") or Path.home() / ".keras").expanduser() / "datasets" / KERAS_FILES[name]
    if not path.exists():
        try:
            download(name)
            path.stat()
        except UsageError:
            raise
        except Exception as error:  # Keras raises a bare Exception
            raise UsageError(
                f"{name} is not in Keras's cache and could not be downloaded ({error}). "
                f"Connect to the internet, or copy {path} and the files beside it from a machine that has them."
            ) from None
    if name == "cifar10":
        found = open_cifar(of_files(str(path.parent.absolute())), wanted, with_names=False)
        assert found
        return found
    if name == "mnist":
        return open_arrays(path, None, wanted)
    return open_arrays(path.with_name(path.name.replace("train", wanted.one_of(["train", "t10k"], name))), None)


def download(name: str) -> None:
    import_tensorflow()
    import keras

    say(f"Downloading {name} into Keras's cache ...")
    with holding(cache_folder("downloads") / "keras.lock"), contextlib.redirect_stdout(io.StringIO()):
        getattr(keras.datasets, name.replace("-", "_")).load_data()
