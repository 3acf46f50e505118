"""Reads ORC files through Arrow, one stripe at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa
from pyarrow import orc

from orcalike.io.file_kinds import opened_as
from orcalike.io.files import File


@dataclass(frozen=True)
class Stripe:
    """One stripe of a file, with a guess at its size in memory."""

    file: File
    number: int
    size: int

    def read(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        with opened_as("ORC", self.file) as stream:
            names = (reader := orc.ORCFile(stream)).schema.names
            present = [number for number, name in enumerate(names) if name in columns]
            yield pa.table(reader.read_stripe(self.number, present or [0]))


def inspect_orc(file: File) -> tuple[pa.Schema, list[Stripe]]:
    with opened_as("ORC", file) as stream:
        count = (reader := orc.ORCFile(stream)).nstripes
        return reader.schema, [Stripe(file, n, 4 * file.size // count) for n in range(count)]
