"""The base class of our layers."""

from typing import Any

import keras

Shape = tuple[int | None, ...]


class Layer(keras.layers.Layer):
    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def portable(self, x: Any) -> Any:
        """Apply this layer's inference to a symbolic tensor using only stock Keras, with the current weights."""
        raise NotImplementedError(f"{type(self).__name__} has no form in stock Keras")

    def _weight(self, name: str, shape: Shape, initializer: Any, trainable: bool = True) -> keras.Variable:
        """Add a weight that stays float32 under mixed precision. The layer casts it where needed."""
        return self.add_weight(name=name, shape=shape, initializer=initializer, trainable=trainable, autocast=False)


def with_weights(layer: keras.layers.Layer, x: Any, weights: list[Any]) -> Any:
    """Call a new stock Keras layer on `x`, and then set its weights."""
    y = layer(x)
    layer.set_weights([keras.ops.convert_to_numpy(weight) for weight in weights])
    return y
