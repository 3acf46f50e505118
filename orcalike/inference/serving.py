"""A SavedModel that takes raw columns by name, and does to them what `predict` does."""

import contextlib
import io
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from orcalike.data.columns.mapping import ColumnMapping, are_channels
from orcalike.data.columns.missing_values import Fill
from orcalike.errors import ModelError, reported_as
from orcalike.inference.output_columns import is_one_value, output_names
from orcalike.inference.signature_names import restore_column_names, tensor_names
from orcalike.model.building.settings import with_settings_of
from orcalike.model.classes import NO_CLASS, Classes
from orcalike.model.inspection import is_random, specs_of
from orcalike.model.preprocessing.preprocessor import forward
from orcalike.model.running.answers import Answers
from orcalike.model.running.prediction import as_plain_tensor
from orcalike.model.signature import Shape, Signature, TensorSpec, TensorSpecs
from orcalike.patches.keras.api import keras_api_of
from orcalike.utils.checks import listing
from orcalike.utils.lazy_tf import Model, tf
from orcalike.utils.nests import leaves


@dataclass(frozen=True, kw_only=True)
class Serving:
    """A model with all that its serving signature needs to know about the columns."""

    model: Model
    signature: Signature
    columns: Mapping[str, list[str]]  # of each input
    column_shapes: Mapping[str, Shape]  # of one row, as far as they have been seen
    other_columns: list[str]  # that an output must not be named like
    padded: Mapping[str, ColumnMapping]  # by the inputs whose rows may differ in length
    listed: Collection[str]  # the inputs whose first axis counts the rows of a group or window
    fills: Mapping[str, Fill]
    classes: Mapping[str, Classes]

    @property
    def tensor_names(self) -> dict[str, str]:
        return tensor_names(dict.fromkeys(leaves(dict(self.columns))))

    def write(self, folder: str) -> None:
        specs = self._specs()
        api = keras_api_of(self.model)
        archive = api.keras.export.ExportArchive()
        archive.track(self.model)
        function = tf.function(self._serve, autograph=api.autograph, input_signature=[specs])
        with with_settings_of(self.model):
            function.get_concrete_function()
        archive.add_endpoint("serve", function)
        with contextlib.redirect_stdout(io.StringIO()):  # Keras 2 has no quiet way
            archive.write_out(folder)
        restore_column_names(folder, self.tensor_names)
        if not is_random(self.model, self.signature.inputs):
            self._check(folder, specs_of(specs, []).with_each(self._short_enough))

    def _short_enough(self, column: TensorSpec) -> TensorSpec:
        """For made-up rows, which no `max_length` may refuse."""
        limits = [x.padding.max_length for x in self.padded.values() if x.padding]
        if not any(limits) or column.shape[:1] != (None,):
            return column
        return replace(column, shape=(min(*filter(None, limits), 5), *column.shape[1:]))

    def _check(self, folder: str, columns: TensorSpecs) -> None:
        answers = Answers.of(self.model, columns, lambda _, x: self._serve(x))
        with reported_as(ModelError, "The exported model would fail", tf.errors.OpError):
            loaded = tf.saved_model.load(folder)
            difference = answers and answers.difference_to(self.model, lambda _, x: loaded.serve(x))
        if difference:
            raise ModelError(
                f"The exported model would not be this one: it {difference}. Look for Python code "
                "in a layer that does something else inside `tf.function`."
            )

    def _specs(self) -> dict[str, Any]:
        dtypes: dict[str, set[str]] = {}
        shapes: dict[str, Shape] = {}
        for spec in self.signature.inputs.items:
            for name in self.columns[spec.name]:
                # Clients have no half precision, and TensorFlow Serving's JSON has none either.
                dtype = "float32" if "float16" in spec.dtype else spec.dtype
                dtypes.setdefault(name, set()).add(dtype)
                shapes.setdefault(name, self._shape_of(name, spec))
        common = {name: own.pop() if len(own) == 1 else "float64" for name, own in dtypes.items()}
        names = self.tensor_names
        return {x: tf.TensorSpec((None, *shapes[x]), common[x], names[x]) for x in shapes}

    def _shape_of(self, name: str, spec: TensorSpec) -> Shape:
        columns = self.columns[spec.name]
        if name in self.column_shapes:
            shape = tuple(self.column_shapes[name])
            return (None, *shape[1:]) if shape and spec.name in self.padded else shape
        if len(columns) == 1:
            return () if is_one_value(spec.shape) else self._open(spec).shape
        if None not in spec.shape and math.prod(n or 0 for n in spec.shape) == len(columns):
            return ()
        raise ModelError(
            f"The widths of the columns {listing(columns)} are not known. Show the estimator such "
            "a table before `export`, with `fit(table, epochs=0)`."
        )

    def _serve(self, columns: dict[str, Any]) -> dict[str, Any]:
        inputs, outputs = self.signature.inputs, self.signature.outputs
        given = {spec.name: self._cut(spec, self._input(spec, columns)) for spec in inputs.items}
        x = inputs.arrange([self._padded(spec, given[spec.name]) for spec in inputs.items])
        results = [as_plain_tensor(one) for one in leaves(forward(self.model, x))]
        pairs = [
            (spec, result[:, : tf.shape(given[spec.length_of])[1]] if spec.length_of else result)
            for spec, result in zip(outputs.items, results, strict=True)
        ]
        values = [_flat_if_one(result, spec.shape) for spec, result in pairs]
        values += [
            _label(result, spec, self.classes[spec.name])
            for spec, result in pairs
            if spec.name in self.classes
        ]
        taken = [] if len(results) == 1 else [*columns, *self.other_columns]
        return dict(zip(output_names(outputs, self.classes, taken, None), values, strict=True))

    def _input(self, spec: TensorSpec, columns: dict[str, Any]) -> Any:
        parts = [self._filled(name, columns[name]) for name in self.columns[spec.name]]
        parts = [part if part.dtype == tf.string else tf.cast(part, spec.dtype) for part in parts]
        rows = tf.shape(parts[0])[0]
        spec = self._open(spec)
        if spec.name in self.listed:
            places = tf.shape(parts[0])[1]
            flat = [tf.reshape(x, (rows, places, math.prod(x.shape[2:]))) for x in parts]
            parts = [tf.concat(flat, axis=-1)]
        elif are_channels([tuple(part.shape[1:]) for part in parts], spec):
            parts = [tf.stack([tf.reshape(part, (rows, -1)) for part in parts], axis=-1)]
        elif len(parts) > 1:
            parts = [tf.concat([tf.reshape(x, (-1, math.prod(x.shape[1:]))) for x in parts], 1)]
        return _reshaped(parts[0], rows, spec.shape)

    def _open(self, spec: TensorSpec) -> TensorSpec:
        return self.padded[spec.name].spec if spec.name in self.padded else spec

    def _cut(self, spec: TensorSpec, tensor: Any) -> Any:
        padding = self.padded[spec.name].padding if spec.name in self.padded else None
        if padding is None or padding.max_length is None:
            return tensor
        limit = padding.max_length
        if padding.keep is not None:
            return tensor[:, :limit] if padding.keep == "first" else tensor[:, -limit:]
        message = f"The rows for {spec.name!r} are longer than their `max_length` of {limit}."
        with tf.control_dependencies(
            [tf.debugging.Assert(tf.shape(tensor)[1] <= limit, [message])]
        ):
            return tf.identity(tensor)

    def _padded(self, spec: TensorSpec, tensor: Any) -> Any:
        if spec.ragged:
            return tf.RaggedTensor.from_tensor(tensor)
        if spec.name in self.padded:
            mapping = self.padded[spec.name]
            missing = tf.maximum(mapping.least_length - tf.shape(tensor)[1], 0)
            fill = mapping.fill if spec.dtype == "string" else tf.cast(mapping.fill, tensor.dtype)
            padding = [[0, 0], [0, missing]] + [[0, 0]] * (len(spec.shape) - 1)
            tensor = tf.pad(tensor, padding, constant_values=fill)
        tensor = tf.ensure_shape(tensor, (None, *spec.shape))
        return tf.sparse.from_dense(tensor) if spec.sparse else tensor

    def _filled(self, name: str, column: Any) -> Any:
        if isinstance(self.fills.get(name, ""), str) or not column.dtype.is_floating:
            return column
        fill = tf.constant(float(self.fills[name]), column.dtype)
        return tf.where(tf.math.is_nan(column), fill, column)


def _reshaped(tensor: Any, rows: Any, shape: Shape) -> Any:
    if shape.count(None) > 1:  # an image of any size, perhaps without its channel
        return tensor if tensor.shape.rank > len(shape) else tensor[..., None]
    return tf.reshape(tensor, [rows, *(-1 if size is None else size for size in shape)])


def _flat_if_one(result: Any, shape: Shape) -> Any:
    if isinstance(result, tf.RaggedTensor):  # a signature has only dense tensors
        return result.to_tensor()
    return tf.reshape(result, [-1]) if is_one_value(shape) else result


def _label(output: Any, spec: TensorSpec, classes: Classes) -> Any:
    if output.dtype.is_floating:
        values = getattr(output, "flat_values", output)
        check = tf.debugging.Assert(~tf.reduce_any(tf.math.is_nan(values)), [NO_CLASS])
        with tf.control_dependencies([check]):
            output = tf.identity(output)
    is_number = type(classes.names[0]) is int
    names = tf.constant(classes.names, tf.int64 if is_number else None)
    if not classes.decided:
        return _flat_if_one(tf.gather(names, tf.argmax(output, axis=-1)), spec.shape[:-1])
    units = tf.cast(output if output.shape.rank > 1 else output[:, None], tf.float64)
    is_chosen = classes.scores(units) >= classes.least_scores
    if not classes.is_multi_label:
        numbers = tf.cast(is_chosen[..., 0], tf.int64)
        return _flat_if_one(tf.gather(names, numbers), spec.shape[:-1])
    lists = tf.ragged.boolean_mask(tf.broadcast_to(names, tf.shape(is_chosen)), is_chosen)
    return lists.to_tensor(min(*classes.names, 0) - 1 if is_number else None)
