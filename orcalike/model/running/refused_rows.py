"""Finds the rows of a batch on which the model's own operations fail."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from orcalike.model.building.settings import with_settings_of
from orcalike.model.preprocessing.preprocessor import forward
from orcalike.model.preprocessing.probing import Probe
from orcalike.patches.keras.api import keras_api_of
from orcalike.utils.lazy_tf import Model, tf


def refused_rows_function(model: Model, spec: Any) -> Callable[[Any, int], np.ndarray]:
    """Takes a batch and its number of rows, and returns a mask."""

    def scored(number: Any, row: Any) -> Any:
        return number, tuple(tf.nest.flatten(forward(model, tf.nest.pack_sequence_as(spec, row))))

    def succeeding(x: Any, count: Any) -> Any:
        """Only a dataset can catch an error inside a graph."""
        rows = tf.data.Dataset.from_tensor_slices(tuple(tf.nest.flatten(x))).batch(1).enumerate()
        results = rows.map(tf.function(scored, autograph=keras_api_of(model).autograph))
        numbers = results.ignore_errors().map(lambda number, _: number)
        # With one more, since a dataset that is empty has no batch.
        numbers = numbers.concatenate(tf.data.Dataset.range(-1, 0))
        return numbers.batch(count + 1).get_single_element()

    with with_settings_of(model):
        out_of_range = Probe(model, spec, {}).out_of_range()
    one_by_one = tf.function(
        succeeding, input_signature=[spec, tf.TensorSpec((), tf.int64)], autograph=False
    )

    def refused(x: Any, rows: int) -> np.ndarray:
        with contextlib.suppress(tf.errors.InvalidArgumentError):  # of what makes the indices
            marks = out_of_range(x, rows)
            if marks.any():
                return marks
        with with_settings_of(model):
            function = one_by_one.get_concrete_function()
        return np.isin(np.arange(rows), function(x, tf.constant(rows, tf.int64)), invert=True)

    return refused
