"""A model's predictions for made-up rows, by which a copy of it shows that it is the same model."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from orcalike.embeddings.access import FirstVectors
from orcalike.errors import ModelError
from orcalike.model.building.devices import CPU
from orcalike.model.building.settings import with_settings_of
from orcalike.model.inspection import is_random, only_trains
from orcalike.model.preprocessing.preprocessor import forward
from orcalike.model.running.prediction import as_input, as_plain_tensor
from orcalike.model.running.stateful import stateful_rows
from orcalike.model.signature import TensorSpec, TensorSpecs
from orcalike.model.variables import restoring, untrained_variables
from orcalike.patches.keras.api import keras_api_of
from orcalike.utils.lazy_tf import Model, tf

_ROWS = 4
_LENGTH = 5
_IMAGE_SIDE = 64
# Of the values, tried in this order, since an index or a logarithm does not take them all.
_RANGES = ((-4, 9), (0, 2), (0, 1))
_MOST_VALUES = 2**20  # in a row
_WORDS = ("1", "2", "10", "0.5")
_TOLERANCE = 1e-3  # for another processor's arithmetic
_OF_HALF_PRECISION = 5e-2

Run = Callable[[Model, Any], Any]


@dataclass(frozen=True)
class Answers:
    """The rows are drawn again wherever they are needed, from `inputs` and `bounds`."""

    inputs: TensorSpecs
    bounds: tuple[int, int]
    outputs: list[np.ndarray]

    @classmethod
    def of(cls, model: Model, inputs: TensorSpecs | None, run: Run = forward) -> "Answers | None":
        """Returns `None` if the model takes no made-up rows, as when it decodes images."""
        if inputs is None or only_trains(model):
            return None
        if sum(math.prod(filter(None, spec.shape)) for spec in inputs.items) > _MOST_VALUES:
            return None
        # TensorFlow prints each failure, so what is likely to fail is not tried.
        api = keras_api_of(model)
        found = None
        has_indices = any(isinstance(x, api.keras.layers.Embedding) for x in api.layers(model))
        is_text = all(spec.dtype == "string" for spec in inputs.items)
        for bounds in _RANGES[-1:] if is_text else _RANGES[has_indices:]:
            with contextlib.suppress(Exception):
                found = cls(inputs, bounds, _outputs(model, inputs, bounds, run))
                if all(np.isfinite(x).all() for x in found.outputs if x.dtype.kind == "f"):
                    break
        return found

    def difference_to(self, copy: Model, run: Run = forward) -> str | None:
        """In words. It raises what the copy raises. A model that draws random numbers has none."""
        outputs = _outputs(copy, self.inputs, self.bounds, run)
        layers = keras_api_of(copy).layers(copy)
        is_half = any("float16" in str(layer.compute_dtype) for layer in layers)
        tolerance = _OF_HALF_PRECISION if is_half else _TOLERANCE
        difference = _difference(self.outputs, outputs, tolerance)
        if difference is None or (run is forward and is_random(copy, self.inputs)):
            return None
        is_steady = not _difference(
            outputs, _outputs(copy, self.inputs, self.bounds, run), tolerance
        )
        return difference if is_steady else None

    def check_rebuilt(self, model: Model) -> None:
        difference = None
        with contextlib.suppress(Exception):  # which real rows will show, with their own message
            difference = self.difference_to(model)
        if difference is not None:
            raise ModelError(
                f"`model_creator` built another model than at its first call: with the same "
                f"weights, it {difference}. Look for the order of a set, `hash`, a random "
                "generator without a seed, or a file or variable that differs between processes. "
                "Compute such values beforehand, and pass them in `config`."
            )


def _outputs(
    model: Model, inputs: TensorSpecs, bounds: tuple[int, int], run: Run
) -> list[np.ndarray]:
    """It leaves the model as it was."""
    generator = np.random.RandomState(0)
    rows = stateful_rows(model) or _ROWS
    changing = untrained_variables(model) + keras_api_of(model).random_states(model)
    tables = FirstVectors().in_use() if run is forward else contextlib.nullcontext()
    with with_settings_of(model), tf.device(CPU), restoring(changing), tables:
        x = inputs.arrange([_made_up(spec, rows, bounds, generator) for spec in inputs.items])
        results = map(as_plain_tensor, tf.nest.flatten(run(model, x)))
        return [np.asarray(getattr(result, "flat_values", result)) for result in results]


def _made_up(spec: TensorSpec, rows: int, bounds: tuple[int, int], generator: Any) -> Any:
    unknown = _IMAGE_SIDE if spec.shape.count(None) > 1 else _LENGTH
    shape = rows, *(unknown if size is None else size for size in spec.shape)
    if spec.dtype == "string":
        return as_input(spec, generator.choice(_WORDS, shape))
    return as_input(spec, generator.uniform(*bounds, shape))


def _difference(ours: list[np.ndarray], theirs: list[np.ndarray], tolerance: float) -> str | None:
    shapes = [[output.shape for output in outputs] for outputs in (theirs, ours)]
    if shapes[0] != shapes[1]:
        return f"gives outputs of the shapes {shapes[0]} instead of {shapes[1]}"
    for own, other in zip(ours, theirs, strict=True):
        differs = own != other
        if own.dtype.kind == "f":
            scale = np.abs(own[np.isfinite(own)]).max(initial=0)
            differs = ~np.isclose(other, own, 0, tolerance * scale + 1e-6, equal_nan=True)
        if differs.any():
            return f"predicts {other[differs][0]} instead of {own[differs][0]} for a made-up row"
    return None
