"""Lets Ray Data sort a table."""

from collections.abc import Iterator, Sequence

import pyarrow as pa

from orcalike.cluster.ray import tasks
from orcalike.data.blocks import Block
from orcalike.data.sources.ray.reading import blocks_of, dataset_of_blocks
from orcalike.data.sources.sorting import ROW_NUMBER, as_blocks, computed

_ONE_TASK_BYTES = 64 * 2**20  # which it sorts in less time than Ray Data needs to start


def sorted_blocks(blocks: Sequence[Block], keys: Sequence[str]) -> Iterator[Block]:
    references = [block.ref for block in blocks]
    keys = [*keys, ROW_NUMBER]
    if sum(block.size for block in blocks) <= _ONE_TASK_BYTES:
        return iter(as_blocks([computed(tasks.submit, _sorted, keys, *references)]))
    dataset = dataset_of_blocks(references).sort(keys)
    return iter([block for block in blocks_of(dataset) if block.rows])


def _sorted(keys: Sequence[str], *tables: pa.Table) -> pa.Table:
    whole = pa.concat_tables(tables, promote_options="permissive")
    return whole.sort_by([(key, "ascending") for key in keys])
