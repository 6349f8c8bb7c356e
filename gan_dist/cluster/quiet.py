"""TensorFlow without its start-up chatter. Set TF_CPP_MIN_LOG_LEVEL to hear it."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator

_WANTED = "TF_CPP_MIN_LOG_LEVEL" in os.environ


@contextlib.contextmanager
def hushed() -> Iterator[None]:
    """Hold back what is written to standard error, some of which obeys no log level, unless the block fails."""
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
    """`lean` keeps Keras from loading the plotting and table libraries that it finds, a second on every rank."""
    if "tensorflow" in sys.modules:
        return
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ["KERAS_BACKEND"] = "tensorflow"
    hidden = [name for name in ("matplotlib", "pandas", "scipy", "sklearn") if lean and name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        with hushed():
            import tensorflow as tf

            tf.config.list_physical_devices()
    finally:
        for name in hidden:
            del sys.modules[name]
    if not _WANTED:
        tf.get_logger().setLevel("ERROR")
