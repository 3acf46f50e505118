"""A table's blocks in Ray's object store, which any number of workers can fetch."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import ray
import ray.cloudpickle

from orcalike.cluster.ray_session import fetch
from orcalike.errors import DataLost

_WHAT = "rows that a node held"


@dataclass
class StoredBlocks:
    """Calling it fetches the block of that number. The blocks last as long as it has them.

    Ray would make the driver keep a record for every block and every worker that gets the list,
    used or not. A worker therefore gets the references as bytes, which Ray does not track.
    """

    references: list["ray.ObjectRef"] = field(default_factory=list)
    digests: list[int] = field(default_factory=list)  # from the first reading

    def __call__(self, number: int) -> pa.Table:
        return _fetch_unchanged(self.references[number], self.digests[number])

    def __reduce__(self) -> tuple[Any, ...]:
        with ThreadPoolExecutor(1) as thread:
            return _Untracked, (thread.submit(self._pickled).result(), self.digests)

    def _pickled(self) -> list[bytes]:
        # Ray then notes them for this short-lived thread alone, and does not pin them for ever.
        ray._private.worker.global_worker.get_serialization_context().set_in_band_serialization()
        return list(map(ray.cloudpickle.dumps, self.references))


@dataclass(frozen=True)
class _Untracked:
    """`StoredBlocks` on a worker."""

    references: list[bytes]
    digests: list[int]

    def __call__(self, number: int) -> pa.Table:
        return _fetch_unchanged(pickle.loads(self.references[number]), self.digests[number])


def _fetch_unchanged(reference: "ray.ObjectRef", digest: int) -> pa.Table:
    found, block = fetch(reference, _WHAT)
    if found != digest:
        raise DataLost(f"{_WHAT}, for which their source now gives others")
    return block
