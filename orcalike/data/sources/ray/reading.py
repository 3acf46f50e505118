"""Ray Data, set up to keep the order of rows and to stay off the screen."""

from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import ray

from orcalike.cluster.context import init, quiet_imports
from orcalike.cluster.ray.nodes import live_nodes
from orcalike.cluster.ray.tasks import RayRef
from orcalike.data.blocks import Block, ReadFunction
from orcalike.utils.grouping import grouped_by_size

_BLOCK_BYTES = 32 * 2**20


def object_store_bytes() -> int:
    """The size of the smallest node's object store."""
    return int(min(node.get("object_store_memory", 0) for node in live_nodes()))


def _block_bytes() -> int:
    return min(max(object_store_bytes() // 16, 2**20), _BLOCK_BYTES)


def dataset_from_readers(
    readers: Sequence[tuple[ReadFunction, int]], schema: pa.Schema | None = None
) -> "ray.data.Dataset":
    """A lazy Dataset of what the readers yield, in their order. Each comes with its size."""
    import ray.data
    from ray.data.block import BlockMetadata

    init()  # or Ray would start by itself, with none of our settings
    quiet_imports()
    unknown = BlockMetadata(num_rows=None, size_bytes=None, input_files=None, exec_stats=None)
    # A Ray Data task costs about 0.1 s, so small readers share one.
    groups = grouped_by_size(readers, _block_bytes(), lambda reader: reader[1])
    tasks = [ray.data.ReadTask(_one_after_another(group), unknown, schema) for group in groups]
    if not tasks:
        return ray.data.from_arrow((schema or pa.schema([])).empty_table())

    class Orcalike(ray.data.Datasource):
        def estimate_inmemory_data_size(self) -> None:
            return None

        def get_read_tasks(self, parallelism: int, *args: Any, **kwargs: Any) -> list[Any]:
            return tasks

    dataset = in_order(ray.data.read_datasource(Orcalike(), override_num_blocks=len(tasks)))
    dataset.context.target_max_block_size = _block_bytes()
    return dataset


def in_order(dataset: "ray.data.Dataset") -> "ray.data.Dataset":
    """A copy that gives its blocks in order, which Ray Data does not do by default."""
    quiet_imports()
    copy = type(dataset).copy(dataset, _deep_copy=True)
    copy.context.execution_options.preserve_order = True
    copy.context.enable_progress_bars = False
    copy.context.print_on_execution_start = False
    return copy


def _one_after_another(readers: Sequence[tuple[ReadFunction, int]]) -> ReadFunction:
    return lambda: (table for read, _ in readers for table in read())


def blocks_of(dataset: "ray.data.Dataset") -> Iterator[Block]:
    for bundle in in_order(dataset).iter_internal_ref_bundles():
        for ref, metadata in zip(bundle.block_refs, bundle.metadata, strict=True):
            yield Block(RayRef(ref), metadata.num_rows, metadata.size_bytes)


def dataset_of_blocks(blocks: list[Any]) -> "ray.data.Dataset":
    import ray.data

    return in_order(ray.data.from_arrow_refs([block.reference for block in blocks]))
