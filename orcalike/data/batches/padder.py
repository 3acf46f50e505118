"""Pads uneven rows inside the step's graph, so that each batch is only as long as it must be.

The rows travel as ragged tensors, and one trace serves all lengths. Every worker pads to the
longest row of the whole batch, since random numbers and statistics depend on a tensor's shape.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from orcalike.data.batches.row_lengths import in_few_sizes
from orcalike.data.batches.tensors import ragged_spec, tensor_spec, to_ragged, to_tensor
from orcalike.data.columns.flat_values import as_one_array
from orcalike.data.columns.mapping import Binding, ColumnMapping
from orcalike.data.columns.packing import row_lengths
from orcalike.errors import DataError
from orcalike.utils.lazy_tf import tf
from orcalike.utils.nests import leaves, map_leaves


@dataclass(frozen=True)
class Padder:
    """A block's data is a tensor for each mapping, and then for each row its batch's lengths."""

    binding: Binding = field(repr=False)
    key: str  # which is equal for padders that trace the same graph

    @classmethod
    def of(cls, binding: Binding) -> "Padder | None":
        uneven = [one for one in binding.mappings if one.is_uneven]
        for mapping in uneven:
            if not _is_masked(mapping) and mapping.role == "label" and mapping.stated_fill is None:
                raise DataError(
                    f"{mapping.subject} has labels of different lengths, and they are not as long "
                    "as an input, so only the loss can leave their padding out. Name the value "
                    f"that it skips: `padding={{{mapping.columns[0]!r}: Padding(value=0)}}`."
                )
        settings = [
            (one.is_uneven, one.fill, one.stated_fill, _is_masked(one)) for one in binding.mappings
        ]
        return cls(binding, repr(settings)) if uneven else None

    @property
    def spec(self) -> tuple[Any, ...]:
        specs = [ragged_spec(x) if x.is_uneven else tensor_spec(x) for x in self.binding.mappings]
        return specs, tf.TensorSpec((None, len(self._uneven)), tf.int32)

    @property
    def stated_fills(self) -> tuple[Any, ...]:
        """For each label, the value that the user has said its loss skips, or `None`."""
        labels = leaves(self.binding.layout[1:2])
        return tuple(self.binding.mappings[number].stated_fill for number in labels)

    def tensors_and_lengths(self, packed: pa.Table, steps: int) -> tuple[list[Any], np.ndarray]:
        """The lengths are those that this worker's rows need, in each of so many equal steps."""
        tensors = []
        longest = []
        for column, mapping in zip(packed.columns, self.binding.mappings, strict=True):
            rows = as_one_array(column)
            tensors.append((to_ragged if mapping.is_uneven else to_tensor)(rows, mapping))
            if mapping.is_uneven:
                lengths = row_lengths(rows, mapping).reshape(steps, -1)
                longest.append(lengths.max(axis=1, initial=mapping.least_length))
        return tensors, np.stack(longest, axis=1)

    def in_few_sizes(self, lengths: np.ndarray) -> np.ndarray:
        if not self.binding.ignores_padding:
            return lengths
        return in_few_sizes(lengths, [one.shape[0] for one in self._uneven])

    def padded(self, data: tuple[list[Any], Any]) -> tuple[Any, ...]:
        """Returns `(x, y, sample_weight)`, and masks like `y` as a fourth if labels are padded."""
        tensors = list(data[0])
        masks: list[Any] = [None] * len(tensors)
        lengths = iter(tf.unstack(data[1][0]))
        for number, mapping in enumerate(self.binding.mappings):
            if mapping.is_uneven:
                rows = tensors[number]
                length = tf.cast(next(lengths), tf.int64)
                shape = tf.stack([rows.nrows(), length, *mapping.shape[1:]])
                dense = rows.to_tensor(_fill(mapping), shape=shape)
                tensors[number] = tf.ensure_shape(dense, tensor_spec(mapping).shape)
                if _is_masked(mapping):
                    mask = tf.sequence_mask(rows.row_lengths(), length)
                    masks[number] = tf.ensure_shape(mask, tensors[number].shape[:2])
        batch = self.binding.arrange(tensors)
        if all(mask is None for mask in masks):
            return batch
        weights = batch[2] if len(batch) > 2 else None
        return *batch[:2], weights, map_leaves(masks.__getitem__, self.binding.layout[1])

    @property
    def _uneven(self) -> list[ColumnMapping]:
        return [one for one in self.binding.mappings if one.is_uneven]


def _fill(mapping: ColumnMapping) -> Any:
    if mapping.dtype == "string":
        return mapping.fill
    return np.array(mapping.fill).astype(mapping.dtype)


def _is_masked(mapping: ColumnMapping) -> bool:
    """Whether it is a padded label whose places are those of its output."""
    is_aligned = mapping.follows or mapping.fixed_length or mapping.spec.labels != "any"
    return mapping.role == "label" and mapping.is_uneven and bool(is_aligned)
