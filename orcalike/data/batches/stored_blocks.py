"""A table's blocks in Ray's object store, which any number of workers can fetch."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import ray
import ray.cloudpickle

from orcalike.cluster.ray_session import fetch

_WHAT = "rows that a node held"


class StoredBlocks(list["ray.ObjectRef"]):
    """Calling it fetches the block of that number. The blocks last as long as this list has them.

    Ray would make the driver keep a record for every block and every worker that gets the list,
    used or not. A worker therefore gets the references as bytes, which Ray does not track.
    """

    def __call__(self, number: int) -> pa.Table:
        return fetch(self[number], _WHAT)

    def __reduce__(self) -> tuple[Any, ...]:
        with ThreadPoolExecutor(1) as thread:
            return _Untracked, (thread.submit(self._pickled).result(),)

    def _pickled(self) -> list[bytes]:
        # Ray then notes them for this short-lived thread alone, and does not pin them for ever.
        ray._private.worker.global_worker.get_serialization_context().set_in_band_serialization()
        return list(map(ray.cloudpickle.dumps, self))


@dataclass(frozen=True)
class _Untracked:
    """`StoredBlocks` on a worker."""

    references: list[bytes]

    def __call__(self, number: int) -> pa.Table:
        return fetch(pickle.loads(self.references[number]), _WHAT)
