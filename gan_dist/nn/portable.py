"""Rebuild a network from stock Keras layers, so that it loads where gan_dist is not installed."""

from typing import Any

import keras

from gan_dist.nn.base import Layer


def to_stock(network: keras.Model) -> keras.Model:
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
        stock = to_stock(layer)
        stock.name = f"{layer.name}_{id(stock)}"  # one network may be called twice
        return stock(*args, **kwargs)
    return layer(*args, **kwargs)
