"""How a dataset was made, as plain data from which another program can make it again."""

import base64
import dataclasses
import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import pyarrow as pa

from orcalike.errors import ArgumentError, warn
from orcalike.io import storage
from orcalike.io.files import File, Paths, absolute_paths, find_files

_READ_BYTES, _READ_FILES = 64 * 2**20, 1000
_LOGIN = re.compile(r"(?<=://)[^/:@]*:[^@]*@")
_HARMLESS_OPTIONS = ("allow_bucket_creation", "anonymous", "endpoint_override", "region", "scheme")


@dataclass(frozen=True)
class Origin:
    """The registered dataset that some data came from.

    Attributes:
        fingerprint: A checksum of its files when they were used.
        changed: Whether they had changed since that version was registered.
    """

    name: str
    version: int
    fingerprint: str
    changed: bool = False

    def __str__(self) -> str:
        return f"{self.name}:{self.version}" + " (changed)" * self.changed


@dataclass(frozen=True, kw_only=True)
class Reference:
    """A dataset's kind, paths, options and transformations."""

    kind: str  # delimited, json, parquet, sql or files
    options: Mapping[str, Any]
    paths: list[str] = field(default_factory=list)
    suffixes: tuple[str, ...] = ()
    files: list[File] = field(default_factory=list)
    steps: tuple[list[Any], ...] = ()  # each is a method's name and its arguments
    origin: Origin | None = None

    @classmethod
    def to_files(
        cls, kind: str, paths: Paths, suffixes: tuple[str, ...], options: Mapping[str, Any]
    ) -> Self:
        paths = absolute_paths(paths)
        files = find_files(paths, suffixes)
        return cls(kind=kind, options=options, paths=paths, suffixes=suffixes, files=files)

    def then(self, step: list[Any]) -> Self:
        return dataclasses.replace(self, steps=(*self.steps, step))

    def to_json(self) -> dict[str, Any]:
        options = dict(self.options)
        if "column_types" in options:
            schema = pa.schema(options["column_types"]).serialize()
            options["column_types"] = base64.b64encode(schema).decode()
        if "skip_lines" in options:
            options["skip_lines"] = list(map(int, options["skip_lines"]))
        paths = list(map(_without_credentials, self.paths))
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
        schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(options["column_types"])))
        options["column_types"] = dict(zip(schema.names, schema.types, strict=True))
    return options


def fingerprint(files: list[File]) -> str:
    """Of names and contents; for much data, of names, sizes and times, which need no reading."""
    is_small = len(files) <= _READ_FILES and sum(file.size for file in files) <= _READ_BYTES
    digest = hashlib.sha256()
    for file in files:
        digest.update(json.dumps([file.name, file.size, is_small or file.modified]).encode())
        if is_small:
            digest.update(file.read())
    return digest.hexdigest()[:16]


def _without_credentials(path: str) -> str:
    if not storage.is_uri(path):
        return path
    base, _, query = _LOGIN.sub("", path, count=1).partition("?")
    # A question mark without an option after it is a glob's.
    kept = [x for x in query.split("&") if "=" not in x or x.partition("=")[0] in _HARMLESS_OPTIONS]
    clean = f"{base}?{'&'.join(kept)}" if any(kept) else base
    if clean != path:
        warn(
            f"The catalog stores {clean} without its login and options. Whoever reads it must "
            "have the credentials in their environment."
        )
    return clean
