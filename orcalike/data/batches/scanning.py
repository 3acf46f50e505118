"""Gives a table's rows to `adapt` as they are, so that no padding is counted."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from orcalike.data.batches import tensors
from orcalike.data.batches.row_lengths import lengths_of, of_equal_lengths, shaped_for
from orcalike.data.batches.steps import Scanned
from orcalike.data.columns.flat_values import as_one_array
from orcalike.data.columns.mapping import Binding


def scan_spec(binding: Binding) -> tuple[Any, ...]:
    unpadded = (replace(one, fixed_length=None) for one in binding.mappings)
    return tensors.batch_spec(binding.with_mappings(unpadded))


def scanned(packed: pa.Table, binding: Binding) -> Iterator[Scanned]:
    """Rows of each length come by themselves."""
    lengths = lengths_of(packed, binding)
    if not lengths.size:
        yield _scanned(packed, binding)
        return
    for rows in of_equal_lengths(lengths):
        yield _scanned(packed.take(np.sort(rows)), shaped_for(binding, lengths[rows[0]]))


def _scanned(packed: pa.Table, binding: Binding) -> Scanned:
    def tensor(number: int) -> Any:
        return tensors.to_tensor(as_one_array(packed.column(number)), binding.mappings[number])

    return Scanned(packed.num_rows, tensor, lambda n: as_one_array(packed.column(n)).flatten())
