"""How a dataset was made, as plain data from which another program can make it again."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

import pyarrow as pa

from orcalike.data.columns.types import schema_from_text, schema_to_text
from orcalike.errors import ArgumentError, warn
from orcalike.io import locations
from orcalike.io.files import File
from orcalike.io.listing import Paths, absolute_paths, find_files

_READ_BYTES, _READ_FILES = 64 * 2**20, 1000
_HARMLESS_OPTIONS = {
    *("allow_bucket_creation", "anonymous", "endpoint_override", "region", "scheme"),
    *("blob_storage_authority", "credential_kind", "dfs_storage_authority", "enable_tls"),
}
# The query of a web address says which file it is, so there only such names are dropped.
_CREDENTIAL = re.compile(
    r".*(token|key|keyid|secret|sig|signature|password|passwd|pwd|pass|credentials?|auth|jwt)"
    r"|authorization|code|policy|session(_?id)?|x-(amz|goog)-.*",
    re.IGNORECASE,
)
_VERSION_WORDS = {"delta": "Delta version", "iceberg": "Iceberg snapshot"}


@dataclass(frozen=True)
class Origin:
    """The registered dataset, or the Delta or Iceberg table, that some data came from.

    `from_delta(origin.name, origin.version)` reads a table's rows again, as does `from_iceberg`.

    Attributes:
        name: The name in the catalog, or the location of the table.
        version: The version in the catalog, or the table's version or snapshot id.
        fingerprint: A checksum of its files when they were used.
        changed: Whether they had changed since that version was registered.
        format: `"delta"` or `"iceberg"` for a table, and `None` for a registered dataset.
    """

    name: str
    version: int
    fingerprint: str
    changed: bool = False
    format: str | None = None

    def __str__(self) -> str:
        if self.format is not None:
            return f"{self.name} ({_VERSION_WORDS[self.format]} {self.version})"
        return f"{self.name}:{self.version}" + " (changed)" * self.changed


class TableVersion(Protocol):
    """One state of a table that has a transaction log."""

    @property
    def version(self) -> int | None: ...

    id: str
    location: str
    sizes: list[int]


@dataclass(frozen=True, kw_only=True)
class Reference:
    """A dataset's kind, paths, options and transformations."""

    kind: str  # delimited, json, parquet, orc, libsvm, delta, iceberg, sql or files
    options: Mapping[str, Any]
    paths: list[str] = field(default_factory=list)
    suffixes: tuple[str, ...] = ()
    files: list[File] = field(default_factory=list)
    steps: tuple[list[Any], ...] = ()  # each is a method's name and its arguments
    sizes: list[int] = field(default_factory=list)  # of its files, or of its table's
    origin: Origin | None = None  # in the catalog
    table: Origin | None = None

    @classmethod
    def to_files(
        cls, kind: str, paths: Paths, suffixes: tuple[str, ...], options: Mapping[str, Any]
    ) -> Self:
        paths = absolute_paths(paths)
        files = find_files(paths, suffixes)
        sizes = [file.size for file in files]
        return cls(
            kind=kind, options=options, paths=paths, suffixes=suffixes, files=files, sizes=sizes
        )

    @classmethod
    def to_table(cls, kind: str, table: TableVersion, options: Mapping[str, Any]) -> Self:
        # With its id, a table that was dropped and made again is told from the old one.
        state = json.dumps([table.id, table.version, sorted(table.sizes)])
        checksum = hashlib.sha256(state.encode()).hexdigest()[:16]
        origin = Origin(_storable(table.location), table.version or 0, checksum, format=kind)
        return cls(
            kind=kind, options=options, paths=[table.location], sizes=table.sizes, table=origin
        )

    def fingerprint(self) -> str:
        return self.table.fingerprint if self.table else _fingerprint(self.files)

    def then(self, step: list[Any]) -> Self:
        return dataclasses.replace(self, steps=(*self.steps, step))

    def to_json(self) -> dict[str, Any]:
        options = dict(self.options)
        if "column_types" in options:
            options["column_types"] = schema_to_text(pa.schema(options["column_types"]))
        if "skip_lines" in options:
            options["skip_lines"] = list(map(int, options["skip_lines"]))
        paths = _without_credentials(self.paths)
        stored = {"kind": self.kind, "paths": paths, "options": options, "steps": self.steps}
        try:
            return json.loads(json.dumps(stored))
        except TypeError as error:
            raise ArgumentError(
                f"The dataset has an option that cannot be stored ({error}). Give it as text."
            ) from None


def options_from_json(stored: Mapping[str, Any]) -> dict[str, Any]:
    options = dict(stored)
    if "column_types" in options:
        schema = schema_from_text(options["column_types"])
        options["column_types"] = dict(zip(schema.names, schema.types, strict=True))
    return options


def _fingerprint(files: list[File]) -> str:
    """Of names and contents; for much data, of names, sizes and times, which need no reading."""
    is_small = len(files) <= _READ_FILES and sum(file.size for file in files) <= _READ_BYTES
    digest = hashlib.sha256()
    for file in files:
        digest.update(json.dumps([file.name, file.size, is_small or file.modified]).encode())
        if is_small:
            digest.update(file.read())
    return digest.hexdigest()[:16]


def _without_credentials(paths: list[str]) -> list[str]:
    stored = list(map(_storable, paths))
    if len(set(stored)) < len(set(paths)):
        raise ArgumentError(
            "Some of the dataset's URIs differ only in what looks like credentials, which a "
            "catalog does not store. Register copies of the files, with `upload_to`."
        )
    if changed := next((new for old, new in zip(paths, stored, strict=True) if new != old), None):
        warn(
            f"The catalog stores {changed} without its login and secret options. Whoever reads it "
            "must have the credentials in their environment."
        )
    return stored


def _storable(path: str) -> str:
    if not locations.is_uri(path):
        return path
    uri = locations.Uri.of(path)

    def is_kept(option: str) -> bool:
        name = option.partition("=")[0]
        is_web = uri.scheme in locations.WEB_SCHEMES
        return not _CREDENTIAL.fullmatch(name) if is_web else name in _HARMLESS_OPTIONS

    query = "&".join(filter(is_kept, uri.query[1:].split("&")))
    return str(dataclasses.replace(uri, login="", query=query and f"?{query}"))
