"""Rebuild a network from stock Keras layers, so that it loads where gan_dist is not installed."""

import re
from typing import Any

import keras

from gan_dist.nn.base import Layer
from gan_dist.nn.naming import sublayers


def to_stock(network: keras.Model) -> keras.Model:
    for _, layer in sublayers(network):
        _reserve(layer.name)
    return _cloned(network)


def _reserve(name: str) -> None:
    """Keep Keras from giving a new layer this name, which may look like an automatic one, such as reshape or add_2."""
    stem = re.sub(r"_\d{1,4}$", "", name)
    while keras.backend.get_uid(stem) <= int(name[len(stem) + 1 :] or 0):
        pass


def _cloned(network: keras.Model) -> keras.Model:
    return keras.models.clone_model(network, clone_function=lambda layer: layer, call_function=_call)


def _call(layer: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(layer, Layer):
        return layer.portable(*args)
    if isinstance(layer, keras.Sequential):
        x = args[0]
        for inner in layer.layers:
            x = _call(inner, x)
        return x
    if isinstance(layer, keras.Model) and isinstance(layer, keras.Function):
        stock = _cloned(layer)
        stock.name = f"{layer.name}_{id(stock)}"  # one network may be called twice
        return stock(*args, **kwargs)
    return layer(*args, **kwargs)
