"""Makes a `tf.data.Dataset` of what else a creator may return: a PyDataset or a generator."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from orcalike.data.columns.binding import no_rows
from orcalike.errors import DataError
from orcalike.utils.checks import is_instance, type_name
from orcalike.utils.lazy_tf import tf
from orcalike.utils.nests import map_leaves

_BATCHES_TO_LEARN_SHAPES = 4


class PythonBatches:
    """The batches of a generator or a PyDataset. A generator is created again for each pass.

    Attributes:
        error: What the user's code raised. TensorFlow would reduce it to text.
    """

    def __init__(
        self, created: Any, create: Callable[[], Any], subject: str, argument: str
    ) -> None:
        self.error: BaseException | None = None
        self._subject = subject
        self._steps: int | None = None
        self._endless = False
        sequences = (("keras", "utils.PyDataset"), ("tf_keras", "utils.Sequence"))
        if any(is_instance(created, *kind) for kind in sequences):
            self._steps = created.num_batches if hasattr(created, "num_batches") else len(created)
            self._endless = self._steps is None
            self._passes: Iterator[Iterable[Any]] = self._sequence_passes(created)
        elif isinstance(created, Iterator):
            self._passes = itertools.chain([created], iter(create, None))
        else:
            raise DataError(
                f"{subject} returned a {type_name(created)}. It must return a tf.data.Dataset, a "
                "keras.utils.PyDataset or a generator, of `(x, y)` batches. Arrays and tables "
                "need no creator: pass them as they are."
            )
        first_pass = iter(next(self._passes))
        head = [_as_arrays(b) for b in itertools.islice(first_pass, _BATCHES_TO_LEARN_SHAPES)]
        if not head:
            raise no_rows(argument)
        self._spec = map_leaves(_common_spec, *head)
        self._passes = itertools.chain([itertools.chain(head, first_pass)], self._passes)

    def as_dataset(self) -> Any:
        dataset = tf.data.Dataset.from_generator(self._batches, output_signature=self._spec)
        if self._endless:
            return dataset.repeat()
        if self._steps is not None:
            return dataset.apply(tf.data.experimental.assert_cardinality(self._steps))
        return dataset

    def _batches(self) -> Iterator[Any]:
        try:
            for batch in next(self._passes):
                yield map_leaves(self._checked, self._spec, _as_arrays(batch))
        except Exception as error:
            self.error = error
            raise

    def _checked(self, spec: Any, value: Any) -> Any:
        if not spec.shape.is_compatible_with(value.shape):
            raise DataError(
                f"{self._subject} gave a batch of shape {tuple(value.shape)} after batches of "
                f"shape {tuple(spec.shape)}. Return `tf.data.Dataset.from_generator(...)` with an "
                "`output_signature` that has None for the sizes that vary."
            )
        if spec.dtype.is_integer and isinstance(value, np.ndarray) and value.dtype.kind == "f":
            raise DataError(
                f"{self._subject} gave floats after integers. Use one dtype throughout."
            )
        return value

    def _sequence_passes(self, sequence: Any) -> Iterator[Iterator[Any]]:
        while True:
            getattr(sequence, "on_epoch_begin", lambda: None)()
            numbers = itertools.count() if self._steps is None else range(self._steps)
            yield map(sequence.__getitem__, numbers)
            sequence.on_epoch_end()


def _as_arrays(batch: Any) -> tuple[Any, ...]:
    def convert(part: Any) -> Any:
        if isinstance(part, Mapping):
            return {key: convert(value) for key, value in part.items()}
        if isinstance(part, list | tuple) and all(len(getattr(a, "shape", ())) for a in part):
            return tuple(map(convert, part))  # several inputs, not the rows of one
        return part if tf.is_tensor(part) else np.asarray(part)

    return tuple(map(convert, batch)) if isinstance(batch, tuple) else (convert(batch),)


def _common_spec(*values: Any) -> Any:
    first = values[0]
    if isinstance(first, tf.RaggedTensor):
        shape = (None, *first.shape[1:])
        return tf.RaggedTensorSpec(shape, first.dtype, first.ragged_rank, first.row_splits.dtype)
    sizes = zip(*(value.shape for value in values), strict=False)
    shape = tuple(s[0] if axis and len(set(s)) == 1 else None for axis, s in enumerate(sizes))
    if isinstance(first, tf.SparseTensor):
        return tf.SparseTensorSpec(shape, first.dtype)
    is_text = isinstance(first, np.ndarray) and first.dtype.kind in "OSU"
    return tf.TensorSpec(shape, tf.string if is_text else first.dtype)
