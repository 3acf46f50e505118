"""One version of a registered dataset, and how it becomes a dataset again."""

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from orcalike.datasets.file_dataset import FileDataset
from orcalike.datasets.reference import Origin, fingerprint, options_from_json
from orcalike.datasets.tabular import TabularDataset
from orcalike.errors import ArgumentError, OrcalikeWarning
from orcalike.io.files import File
from orcalike.utils.checks import (
    check_name,
    check_optional_int,
    counted,
    format_bytes,
    listing,
    suggestion,
)

Dataset = TabularDataset | FileDataset
T = TypeVar("T", bound=Any)

_MAKERS: dict[str, Any] = {
    "delimited": TabularDataset.from_delimited_files,
    "json": TabularDataset.from_json_files,
    "parquet": TabularDataset.from_parquet_files,
    "sql": TabularDataset.from_sql_query,
    "files": FileDataset.from_files,
}
_STEPS = {
    "keep_columns": TabularDataset.keep_columns,
    "drop_columns": TabularDataset.drop_columns,
    "take": TabularDataset.take,
    "random_split": lambda table, share, seed, side: table.random_split(share, seed)[side],
}
_GIVEN_NONE: Any = object()


@dataclass(frozen=True, kw_only=True)
class DatasetVersion:
    """An entry of a `Catalog`.

    Attributes:
        created: In UTC, as ISO 8601.
        reference: The dataset's paths, options and transformations.
        fingerprint: Of its files when it was registered; `files` and `size` are also from then.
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

    def open(self, *, decode: Any = _GIVEN_NONE, connect: Any = None) -> Dataset:
        """The dataset, with a warning if its files have changed. See `Catalog.get`."""
        kind, options = self.reference["kind"], options_from_json(self.reference["options"])
        if kind == "sql":
            if connect is None:
                raise self._needs("a SQL query", "`connect=`, a function that opens a connection")
            options["connect"] = connect
        else:
            options["paths"] = self.reference["paths"]
        if kind == "files" and decode is not _GIVEN_NONE:
            options["decode"] = decode
        elif options.get("decode"):
            raise self._needs("decoded files", f"`decode={options['decode']}`, or `decode=None`")
        dataset = _MAKERS[kind](**options)
        origin = self._origin(dataset.reference.files)
        dataset.reference = dataclasses.replace(dataset.reference, origin=origin)
        for name, *arguments in self.reference["steps"]:
            dataset = _STEPS[name](dataset, *arguments)  # type: ignore[operator]
        return dataset

    def _origin(self, files: list[File]) -> Origin:
        now = fingerprint(files)
        if now != self.fingerprint:
            warnings.warn(
                f"The files of dataset {self.name}:{self.version} have changed since it was "
                f"registered on {self.created[:10]}: it had {_extent(self.files, self.size)}, and "
                f"has {_extent(len(files), sum(file.size for file in files))}. Register it again "
                "for a new version.",
                OrcalikeWarning,
                stacklevel=4,
            )
        return Origin(self.name, self.version, now, changed=now != self.fingerprint)

    def _needs(self, what: str, argument: str) -> ArgumentError:
        return ArgumentError(
            f"Dataset {self.name!r} is {what}, and the catalog holds no Python code and no "
            f"credentials. Pass {argument}."
        )


def chosen_version(
    entries: Callable[[str | None], Sequence[T]],
    name: str,
    version: int | None,
    *,
    missing: Callable[[str], Exception],
    where: str,
    how_to_add: str,
) -> T:
    """Of a dataset or a model; by default the latest. `entries` lists one name's, or all."""
    version = check_optional_int("version", version)
    found = {one.version: one for one in entries(check_name("name", name))}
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
    return f"{counted(files, 'file')} of {format_bytes(size)}"
