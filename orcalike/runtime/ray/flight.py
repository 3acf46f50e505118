"""Moves a DataFrame to the Ray nodes on Spark's own executors, without any shared storage.

Each of Spark's tasks sends its rows over Arrow Flight to a receiver on its own machine, which puts
them in Ray's object store. The task returns only the keys of what it sent, so the rows of a task
that failed and was repeated are never read twice.
"""

import contextlib
import functools
import secrets
import uuid
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import psutil
import pyarrow as pa
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orcalike.cluster.ray.nodes import live_nodes_by_id
from orcalike.cluster.ray.tasks import RayRef, put
from orcalike.collectives.ports import address_of
from orcalike.data.blocks import Readers, fetch
from orcalike.errors import DataLost
from orcalike.patches.spark import with_plain_names
from orcalike.utils.grouping import grouped_by_size

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

_BLOCK_BYTES = 16 * 2**20
_RECEIVER = "a node that received Spark's rows"


@contextlib.contextmanager
def sent_to_ray(df: "DataFrame") -> Iterator[Readers]:
    """Computes `df` once, and gives a reader and a size for each block, in their order."""
    nodes = [node for node, resources in live_nodes_by_id().items() if resources.get("CPU")]
    if not nodes:
        raise DataLost("every Ray node on Spark's executors")
    secret = secrets.token_hex()
    actor = ray.remote(num_cpus=0)(OrcalikeReceiver)
    places = (NodeAffinitySchedulingStrategy(node, soft=False) for node in nodes)
    receivers = [actor.options(scheduling_strategy=place).remote(secret) for place in places]

    def addresses() -> list[tuple[str, int]]:
        return [fetch(RayRef(one.address.remote()), _RECEIVER) for one in receivers]

    try:
        send = functools.partial(_send, addresses(), secret)
        try:
            sent = with_plain_names(df).mapInArrow(send, "receiver long, key string, size long")
            blocks = sent.collect()
        except Exception:
            addresses()  # if one has gone, that is the cause, and the rows can be sent again
            raise
        yield [
            (functools.partial(_read, receivers[number], key, df.columns), size)
            for number, key, size in blocks
        ]
    finally:
        for receiver in receivers:
            ray.kill(receiver)


class OrcalikeReceiver:
    """A Flight server on one node. It owns the tables that it is sent, which end with it."""

    def __init__(self, secret: str) -> None:
        from pyarrow import flight

        tables: dict[str, RayRef] = {}

        class Server(flight.FlightServerBase):
            def do_put(self, context: Any, descriptor: Any, reader: Any, writer: Any) -> None:
                given, key = descriptor.path
                if not secrets.compare_digest(given, secret.encode()):
                    raise flight.FlightUnauthenticatedError("These rows were not asked for.")
                tables[key.decode()] = put(reader.read_all().combine_chunks())

        self._tables = tables
        self._host = ray.util.get_node_ip_address()
        self._server = Server(f"grpc://{address_of(self._host, 0)}")

    def address(self) -> tuple[str, int]:
        return self._host, self._server.port

    def table(self, key: str) -> RayRef:
        return self._tables[key]


def _send(
    addresses: list[tuple[str, int]], secret: str, batches: Iterator[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    from pyarrow import flight
    from pyspark import TaskContext

    own = {one.address for of_device in psutil.net_if_addrs().values() for one in of_device}
    near = [n for n, (host, _) in enumerate(addresses) if host in own] or range(len(addresses))
    number = near[TaskContext.get().partitionId() % len(near)]
    location = f"grpc://{address_of(*addresses[number])}"
    with flight.connect(location, generic_options=[("grpc.enable_http_proxy", 0)]) as client:
        for group in grouped_by_size(batches, _BLOCK_BYTES, lambda batch: batch.nbytes):
            table = pa.Table.from_batches(group)
            key = uuid.uuid4().hex
            writer, _ = client.do_put(flight.FlightDescriptor.for_path(secret, key), table.schema)
            with writer:
                writer.write_table(table)
            yield pa.record_batch({"receiver": [number], "key": [key], "size": [table.nbytes]})


def _read(receiver: Any, key: str, names: list[str]) -> Iterator[pa.Table]:
    table = fetch(RayRef(receiver.table.remote(key)), _RECEIVER)
    yield fetch(table, _RECEIVER).rename_columns(names)
