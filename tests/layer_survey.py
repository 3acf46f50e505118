"""Finds a Keras's layers that draw random numbers or keep statistics, and makes models of them.

A layer of a later Keras is found without a change here. If it needs an argument that `_VALUES`
lacks, the test fails until that is added.
"""

import inspect
import re

import numpy as np

_DRAWING = re.compile(r"seed|dropout")  # in the name of an argument
_KEEPING = re.compile(r"\.assign(_add|_sub)?\(|_assign_|add_update\(")  # in the source of `call`
_VALUES = {
    **dict.fromkeys(["dropout", "recurrent_dropout", "rate", "stddev", "factor"], 0.3),
    **dict.fromkeys(["height_factor", "width_factor", "x_factor", "y_factor"], 0.3),
    **dict.fromkeys(["addition_factor", "threshold_factor", "momentum"], 0.3),
    **dict.fromkeys(["units", "filters", "key_dim", "head_dim", "num_heads"], 2),
    **dict.fromkeys(["num_query_heads", "chain_depth", "num_chains"], 2),
    **dict.fromkeys(["height", "width"], 4),
    "num_key_value_heads": 1,
    "value_range": (0, 1),
    "kernel_size": 3,
    "seed": 5,
}
_SPECIAL = {
    "RandomPosterization": {"factor": (2, 6)},
    "RandomElasticTransform": {"factor": 0.9, "scale": 0.5},
    "Dense": {"use_bias": False},  # whose gradient float8 training rounds to bfloat16
    "EinsumDense": {"equation": "ab,bc->ac", "output_shape": 3},
}
_SHAPES = [(6, 6, 3), (3, 3), (3,), (2, 3, 3, 2), (2, 3, 3, 3, 1)]


def surveyed(keras):
    """The names of those layers."""
    classes = {x: name for name, x in vars(keras.layers).items() if inspect.isclass(x)}
    kinds = [kind for kind in classes if issubclass(kind, keras.layers.Layer)]
    names = {classes[kind] for kind in kinds if _draws(kind) or _keeps_statistics(kind)}
    # Two need JAX, and the cells stand for the third.
    return sorted(names - {"FlaxLayer", "JaxLayer", "RNN"})


def _draws(kind):
    return any(map(_DRAWING.search, _arguments_of(kind)))


def _arguments_of(kind):
    """With the seeds and dropout rates that it passes on to its base class."""
    names = list(inspect.signature(kind.__init__).parameters)
    base = kind.__base__
    is_passed_on = "kwargs" in names and "layers" in base.__module__
    return names + list(filter(_DRAWING.search, _arguments_of(base) if is_passed_on else []))


def _keeps_statistics(kind):
    return _has_float8(kind) or bool(_KEEPING.search(inspect.getsource(kind.call)))


def _has_float8(kind):
    return "_float8_call" in vars(kind) and kind.__name__ != "Layer"


def _made(keras, name):
    layers = keras.layers
    kind = getattr(layers, name)
    arguments = {x: _VALUES[x] for x in _arguments_of(kind) if x in _VALUES}
    if issubclass(kind, layers.Wrapper):
        arguments["layer"] = layers.Dense(3)
    if _has_float8(kind):
        arguments["dtype"] = "float8_from_float32"
    layer = kind(**arguments | _SPECIAL.get(name, {}))
    return layers.RNN(layer) if name.endswith("Cell") else layer


def _applied(keras, name, values):
    layer = _made(keras, name)
    if "Attention" not in name:
        return layer(values)
    is_pair = "value" in inspect.signature(layer.call).parameters
    return layer(values, values) if is_pair else layer([values, values])


def _shape_for(keras, name):
    shapes = _SHAPES[1:] if re.search("Attention|Dense|Cell", name) else _SHAPES
    failures = []
    for shape in shapes[1:] if name == "EinsumDense" else shapes:
        try:
            _applied(keras, name, keras.Input(shape))
        except (ValueError, TypeError) as error:
            failures.append(error)
        else:
            return shape
    raise ExceptionGroup(f"{name} could not be made", failures)


def model_with(keras, name):
    """The weights before the layer see its gradient, and those after it its output."""
    layers = keras.layers
    shape = _shape_for(keras, name)
    is_augmentation = "preprocessing" in getattr(layers, name).__module__
    inputs = keras.Input((4,))
    values = layers.Dense(int(np.prod(shape)), "sigmoid", trainable=not is_augmentation)(inputs)
    values = _applied(keras, name, layers.Reshape(shape)(values))
    if is_augmentation:  # which may give another size in inference
        values = layers.Resizing(4, 4)(values)
    model = keras.Model(inputs, layers.Dense(1)(layers.Flatten()(values)))
    model.compile(keras.optimizers.SGD(0.02), "mse", jit_compile=False)
    return model
