"""Use Keras's default configuration, whatever ~/.keras/keras.json says."""

import contextlib
from collections.abc import Iterator

import keras

_STOCK = {"image_data_format": "channels_last", "floatx": "float32", "epsilon": 1e-7, "dtype_policy": "float32"}


def use_stock_keras() -> dict[str, object]:
    """Returns the previous configuration."""
    before = {name: getattr(keras.config, name)() for name in _STOCK}
    _configure(dict(_STOCK))
    return before


@contextlib.contextmanager
def stock_keras() -> Iterator[None]:
    """Restores the configuration afterwards: in the user's process, their own networks may need it."""
    before = use_stock_keras()
    try:
        yield
    finally:
        _configure(before)


def _configure(values: dict[str, object]) -> None:
    for name, value in values.items():
        getattr(keras.config, f"set_{name}")(value)
