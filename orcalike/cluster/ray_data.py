"""Ray Data, set up to keep the order of rows and to stay off the screen."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import pyarrow as pa
import ray

from orcalike.cluster.context import init

Reader = Callable[[], Iterable[pa.Table]]

_BLOCK_BYTES = 32 * 2**20


def dataset_from_readers(readers: Sequence[Reader]) -> "ray.data.Dataset":
    """A lazy Dataset of what the readers yield, in their order; each runs as one task."""
    import ray.data
    from ray.data.block import BlockMetadata

    init().quiet_imports()
    unknown = BlockMetadata(num_rows=None, size_bytes=None, input_files=None, exec_stats=None)
    tasks = [ray.data.ReadTask(_as_function(reader), unknown) for reader in readers]
    if not tasks:
        return ray.data.from_arrow(pa.table({}))

    class Orcalike(ray.data.Datasource):
        def estimate_inmemory_data_size(self) -> None:
            return None

        def get_read_tasks(self, parallelism: int, *args: Any, **kwargs: Any) -> list[Any]:
            return tasks

    dataset = in_order(ray.data.read_datasource(Orcalike(), override_num_blocks=len(tasks)))
    dataset.context.target_max_block_size = _BLOCK_BYTES
    return dataset


def in_order(dataset: "ray.data.Dataset") -> "ray.data.Dataset":
    """A copy that gives its blocks in order, which Ray Data does not do by default."""
    init().quiet_imports()
    copy = type(dataset).copy(dataset, _deep_copy=True)
    copy.context.execution_options.preserve_order = True
    copy.context.enable_progress_bars = False
    copy.context.print_on_execution_start = False
    return copy


def _as_function(reader: Reader) -> Reader:
    return lambda: reader()  # Ray Data wants a `__name__`, which partials lack
