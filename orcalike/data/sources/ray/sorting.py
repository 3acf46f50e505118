"""Lets Ray Data sort a table."""

from collections.abc import Sequence

import pyarrow as pa

from orcalike.cluster.ray import tasks
from orcalike.data.blocks import Block
from orcalike.data.sources.ray.reading import blocks_of, dataset_of_blocks
from orcalike.data.sources.sorting import as_blocks, computed

_ONE_TASK_BYTES = 64 * 2**20  # which it sorts in less time than Ray Data needs to start


def sorted_blocks(blocks: Sequence[Block], keys: Sequence[str]) -> list[Block]:
    references = [block.ref for block in blocks]
    if sum(block.size for block in blocks) <= _ONE_TASK_BYTES:
        return as_blocks([computed(tasks.submit, _sorted, keys, *references)])
    return [
        block for block in blocks_of(dataset_of_blocks(references).sort(list(keys))) if block.rows
    ]


def _sorted(keys: Sequence[str], *tables: pa.Table) -> pa.Table:
    whole = pa.concat_tables(tables, promote_options="permissive")
    return whole.sort_by([(key, "ascending") for key in keys])
