"""What one call of a data creator has returned, as a checked `tf.data.Dataset`."""

from collections.abc import Callable, Iterator
from typing import Any

from orcalike.data.batches.creators.generators import PythonBatches
from orcalike.data.columns.mapping import label_shape
from orcalike.errors import DataError
from orcalike.model.signature import Signature
from orcalike.utils.lazy_tf import tf
from orcalike.utils.nests import leaves, map_leaves, named_leaves


class Pipeline:
    """Its batches are tuples: `(x,)`, `(x, y)` or `(x, y, sample_weight)`.

    Attributes:
        subject: What a message calls the creator.
        steps: In one pass, where known.
    """

    def __init__(self, create: Callable[[], Any], argument: str, first_pass: int) -> None:
        self.subject = f"The creator passed as `{argument}`"
        self._next_pass = first_pass
        dataset = create()
        self._python: PythonBatches | None = None
        if not isinstance(dataset, tf.data.Dataset):
            self._python = PythonBatches(dataset, create, self.subject, argument)
            dataset = self._python.as_dataset()
        options = tf.data.Options()
        options.deterministic = True
        as_tuple = tf.autograph.experimental.do_not_convert(lambda *parts: parts)
        self._dataset = dataset.with_options(options).map(as_tuple)
        self._check_batched()
        cardinality = int(dataset.cardinality())
        self.steps = cardinality if cardinality >= 0 else None
        self.endless = cardinality == tf.data.INFINITE_CARDINALITY

    @property
    def spec(self) -> tuple[Any, ...]:
        return map_leaves(_with_any_rows, self._dataset.element_spec)

    def fit_labels(self, signature: Signature) -> None:
        spec, outputs = self.spec, signature.outputs.items
        if len(spec) < 2 and signature.needs_labels:
            raise DataError(
                f"{self.subject} gives batches without labels. Give `(x, y)`, as in "
                "`tf.data.Dataset.from_tensor_slices((x, y)).batch(batch_size)`."
            )
        labels = list(named_leaves(spec[1:2]))
        if len(labels) != len(outputs):
            return  # only the model's own loss knows how they pair up
        by_name = {spec.name: spec for spec in outputs}
        shapes = []
        for (name, label), output in zip(labels, outputs, strict=True):
            seen = tuple(label.shape[1:])
            output = by_name.get(name, output)
            shape = label_shape(self.subject, seen, output, integer=label.dtype.is_integer)
            shapes.append(None if shape == seen else shape)

        def align(x: Any, y: Any, *weights: Any) -> tuple[Any, ...]:
            wanted = iter(shapes)
            return x, map_leaves(lambda label: _reshaped(label, next(wanted)), y), *weights

        if any(shape is not None for shape in shapes):
            self._dataset = self._dataset.map(tf.autograph.experimental.do_not_convert(align))

    def read(self, pass_number: int, function: Callable[..., Any]) -> Iterator[Any]:
        """What the function, which is traced, makes of each batch of one pass."""
        mapped = self._dataset.map(tf.autograph.experimental.do_not_convert(function))
        try:
            # A shuffle draws its next order from each new iterator, so replay the skipped ones.
            for _ in range(self._next_pass, pass_number):
                next(iter(mapped), None)
            self._next_pass = pass_number + 1
            yield from mapped.prefetch(2)
        except tf.errors.OpError:
            if self._python is not None and self._python.error is not None:
                raise self._python.error from None
            raise

    def _check_batched(self) -> None:
        spec = self._dataset.element_spec
        if len(spec) > 3:
            raise DataError(
                f"{self.subject} gives tuples of {len(spec)} parts. Give `x`, `(x, y)` or "
                "`(x, y, sample_weight)`; several inputs go in a tuple or dict inside `x`."
            )
        shapes = [tensor.shape for tensor in leaves(spec)]
        if any(shape.rank is None for shape in shapes):
            raise DataError(
                f"{self.subject} gives tensors of unknown shape, as `tf.py_function` does. "
                "State their shapes with `tf.ensure_shape`."
            )
        if any(shape.rank == 0 for shape in shapes) or len({s[0] for s in shapes} - {None}) > 1:
            raise DataError(
                f"{self.subject} gives single rows, of shapes {[tuple(s) for s in shapes]}. End "
                "it with `.batch(batch_size)`."
            )


def _with_any_rows(spec: Any) -> Any:
    shape = (None, *spec.shape[1:])
    if isinstance(spec, tf.RaggedTensorSpec):
        return tf.RaggedTensorSpec(shape, spec.dtype, spec.ragged_rank, spec.row_splits_dtype)
    return type(spec)(shape, spec.dtype)


def _reshaped(label: Any, shape: tuple[int | None, ...] | None) -> Any:
    if shape is None:
        return label
    return tf.expand_dims(label, -1) if None in shape else tf.reshape(label, (-1, *shape))
