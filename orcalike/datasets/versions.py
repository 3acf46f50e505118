"""One version of a registered dataset, and how it becomes a dataset again."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from orcalike.datasets.file_dataset import FileDataset
from orcalike.datasets.reference import Origin, Reference, options_from_json
from orcalike.datasets.tabular import TabularDataset
from orcalike.errors import ArgumentError, warn
from orcalike.utils import checks
from orcalike.utils.checks import listing, suggestion

Dataset = TabularDataset | FileDataset
T = TypeVar("T", bound=Any)
Wording = tuple[type[Exception], str, str]  # for an error: its class, its start, and the remedy

_MAKERS: dict[str, Any] = {
    "delimited": TabularDataset.from_delimited_files,
    "json": TabularDataset.from_json_files,
    "parquet": TabularDataset.from_parquet_files,
    "orc": TabularDataset.from_orc_files,
    "libsvm": TabularDataset.from_libsvm_files,
    "delta": TabularDataset.from_delta,
    "iceberg": TabularDataset.from_iceberg,
    "sql": TabularDataset.from_sql_query,
    "files": FileDataset.from_files,
}
_GIVEN_NONE: Any = object()


@dataclass(frozen=True, kw_only=True)
class DatasetVersion:
    """An entry of a `Catalog`.

    Attributes:
        created: The time of its registration, in UTC as ISO 8601.
        reference: The dataset's paths, options and transformations.
        fingerprint: A checksum of its files at that time. `files` and `size` are from then too.
    """

    name: str
    version: int
    description: str
    tags: dict[str, str]
    created: str
    reference: dict[str, Any]
    fingerprint: str
    files: int
    size: int

    def open(
        self,
        *,
        decode: Any = _GIVEN_NONE,
        connect: Any = None,
        table: Any = None,
        encoding: str | None = None,
    ) -> Dataset:
        """Opens this version, and warns if its files have changed since it was registered.

        Args:
            decode: For a FileDataset, its `decode` function, or `None` for the raw files.
            connect: For a query, a function that opens a connection.
            table: For an Iceberg table, the one from its catalog, if the stored metadata file is
                gone or needs the catalog's credentials.
            encoding: For text files, their encoding, if they were registered without it.

        Returns:
            A TabularDataset or a FileDataset.

        Raises:
            ArgumentError: The dataset needs a function that was not given.
            StorageError: Its files are gone.
        """
        kind, options = self.reference["kind"], options_from_json(self.reference["options"])
        if kind == "sql":
            if connect is None:
                raise self._needs("a SQL query", "`connect=`, a function that opens a connection")
            options["connect"] = connect
        elif kind == "delta":
            (options["path"],) = self.reference["paths"]
        elif kind == "iceberg":
            options["table"] = self.reference["paths"][0] if table is None else table
        else:
            options["paths"] = self.reference["paths"]
        if kind == "files" and decode is not _GIVEN_NONE:
            options["decode"] = decode
        elif options.get("decode"):
            raise self._needs("decoded files", f"`decode={options['decode']}`, or `decode=None`")
        if encoding is not None and "encoding" in options:
            options["encoding"] = encoding
        dataset = _MAKERS[kind](**options)
        origin = self._origin(dataset.reference)
        dataset.reference = dataclasses.replace(dataset.reference, origin=origin)
        for name, *arguments in self.reference["steps"]:
            if name == "random_split":  # whose last argument says which half
                dataset = dataset.random_split(*arguments[:-1])[arguments[-1]]
            else:
                dataset = getattr(dataset, name)(*arguments)
        return dataset

    def _origin(self, reference: Reference) -> Origin:
        now, sizes = reference.fingerprint(), reference.sizes
        if now != self.fingerprint:
            warn(
                f"The files of dataset {self.name}:{self.version} have changed since it was "
                f"registered on {self.created[:10]}: it had {_extent(self.files, self.size)}, and "
                f"has {_extent(len(sizes), sum(sizes))}. Register it again "
                "for a new version."
            )
        return Origin(self.name, self.version, now, changed=now != self.fingerprint)

    def _needs(self, what: str, argument: str) -> ArgumentError:
        return ArgumentError(
            f"Dataset {self.name!r} is {what}, and the catalog holds no Python code and no "
            f"credentials. Pass {argument}."
        )


def chosen_version(
    entries: Callable[[str | None], Sequence[T]], name: str, version: int | None, words: Wording
) -> T:
    """Returns a version of a dataset or a model, by default the latest."""
    missing, where, how_to_add = words
    version = checks.check_optional_int("version", version)
    found = {one.version: one for one in entries(checks.check_name("name", name))}
    if not found:
        names = list(dict.fromkeys(one.name for one in entries(None)))
        raise missing(
            f"{where} {name!r}.{suggestion(name, names)} It has {listing(names) or 'none'}; add "
            f"one with `{how_to_add}`."
        )
    if version is not None and version not in found:
        raise missing(f"{name!r} has the versions {listing(found)}, not {version}.")
    return found[version or max(found)]


def _extent(files: int, size: int) -> str:
    return f"{checks.counted(files, 'file')} of {checks.format_bytes(size)}"
