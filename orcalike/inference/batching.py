"""Cuts packed rows into the batches that a prediction runs on."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from orcalike.data.batches import row_lengths
from orcalike.data.batches.tensors import rows_at_once, to_batch
from orcalike.data.columns.mapping import Binding
from orcalike.model.running.rows import slice_rows


def batches_of(
    packed: pa.Table, binding: Binding, batch_size: int, *, in_order: bool, with_xla: bool
) -> Iterator[tuple[np.ndarray, Any]]:
    """The numbers of each batch's rows, and its inputs.

    Unless the model ignores padding, rows share a batch only if each is padded as it is alone.
    """
    if not any(mapping.padded and not mapping.spec.ragged for mapping in binding.mappings):
        yield from _even_batches(packed, binding, batch_size)
        return
    lengths = row_lengths.padded_lengths_of(packed, binding)
    if in_order:
        runs = [np.arange(packed.num_rows)]
    elif binding.ignores_padding:
        runs = [row_lengths.by_length(lengths)]
        if with_xla:
            lengths = row_lengths.in_few_sizes(lengths, lengths.max(axis=0))
    else:
        runs = row_lengths.of_equal_lengths(lengths)
    for run in runs:
        rows = packed.take(run)
        for first in range(0, len(run), batch_size):
            numbers = run[first : first + batch_size]
            shaped = row_lengths.shaped_for(binding, lengths[numbers].max(axis=0))
            yield numbers, to_batch(rows.slice(first, batch_size), shaped)[0]


def _even_batches(
    packed: pa.Table, binding: Binding, batch_size: int
) -> Iterator[tuple[np.ndarray, Any]]:
    """Many become tensors at once."""
    block_rows = batch_size * max(rows_at_once(binding) // batch_size, 1)
    for first in range(0, packed.num_rows, block_rows):
        block = packed.slice(first, block_rows)
        (x,) = to_batch(block, binding)
        for start in range(0, block.num_rows, batch_size):
            stop = min(start + batch_size, block.num_rows)
            yield np.arange(first + start, first + stop), slice_rows(x, start, stop)
