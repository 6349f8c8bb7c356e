"""Import TensorFlow without its start-up messages. Set TF_CPP_MIN_LOG_LEVEL=0 to see them."""

import contextlib
import gc
import os
import platform
import sys
import tempfile
from collections.abc import Iterator

_WANTED = os.environ.get("TF_CPP_MIN_LOG_LEVEL", "3") != "3"
UNNEEDED = ("cv2", "IPython", "matplotlib", "pandas", "scipy", "sklearn")
"""Libraries that Keras imports if it finds them."""


@contextlib.contextmanager
def hushed() -> Iterator[None]:
    """Capture standard error, some of which ignores log levels, and print it only if the block raises."""
    if _WANTED:
        yield
        return
    sys.stderr.flush()
    saved = os.dup(2)
    with tempfile.TemporaryFile() as held:
        os.dup2(held.fileno(), 2)
        try:
            yield
        except BaseException:
            held.seek(0)
            os.write(saved, held.read())
            raise
        finally:
            sys.stderr.flush()
            os.dup2(saved, 2)
            os.close(saved)


def import_tensorflow(lean: bool = False) -> None:
    """`lean` is for gan_dist's own processes, not the user's, and saves seconds on every rank.

    It stops Keras from importing plotting, notebook and table libraries, and the garbage collector from scanning
    TensorFlow's own objects again and again while graphs are traced.
    """
    if "tensorflow" in sys.modules:
        return
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ["KERAS_BACKEND"] = "tensorflow"
    if platform.machine() == "x86_64":  # without AVX-512 TensorFlow leaves oneDNN off, and runs at half the speed
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    hidden = [name for name in UNNEEDED if lean and name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    if lean:
        os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # else any command takes all GPU memory
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        with hushed():
            import tensorflow as tf

            tf.config.list_physical_devices()
            if lean:
                from gan_dist.runtime.keras_config import use_stock_keras

                use_stock_keras()
    finally:
        for name in hidden:
            del sys.modules[name]
        if lean:
            gc.freeze()
            gc.set_threshold(50_000)
        if was_collecting:
            gc.enable()
    if not _WANTED:
        tf.get_logger().setLevel("ERROR")
