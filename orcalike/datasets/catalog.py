"""Datasets by name and version, in a SQLite file."""

import contextlib
import dataclasses
import datetime
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orcalike.datasets.upload import uploaded
from orcalike.datasets.versions import Dataset, DatasetVersion, chosen_version
from orcalike.errors import ArgumentError, StorageError
from orcalike.io import locations
from orcalike.utils.checks import check_name, check_tags, listing, too_new, type_name
from orcalike.utils.markup import pairs, table

if TYPE_CHECKING:
    import sqlite3

FORMAT_VERSION = 1
INPUTS_VARIABLE = "ORCALIKE_INPUTS"
_LOCK_TIMEOUT_S = 60
_TABLE = "datasets (name TEXT, version INTEGER, entry TEXT, PRIMARY KEY (name, version))"


class Catalog:
    """Stores where a dataset's files are and how to read them, but no rows, code or credentials.

    Args:
        path: A file on a local disk. The default is `catalog.db` in `ORCALIKE_HOME`.

    Example:
        >>> Catalog().register("iris", TabularDataset.from_delimited_files("iris.csv"))
        >>> est.fit(Catalog().get("iris"), feature_cols=..., label_cols=...)
    """

    def __init__(self, path: locations.Location | None = None) -> None:
        self.path = Path(locations.local_path(path or locations.home() / "catalog.db", "path"))

    def register(
        self,
        name: str,
        dataset: Dataset,
        *,
        description: str = "",
        tags: Mapping[str, Any] | None = None,
        upload_to: locations.Location | None = None,
    ) -> DatasetVersion:
        """Adds a version of a dataset, unless the latest version is the same in every respect.

        Args:
            name: A name of letters, digits, `_`, `-` and `.`.
            dataset: A TabularDataset with its transformations, or a FileDataset.
            description: Any text.
            tags: A dict, whose values are stored as text.
            upload_to: A directory or URI to which the files are first copied. The version then
                refers to the copies, so later changes to the originals do not affect it.

        Returns:
            The new version, or the latest one if nothing differs.

        Raises:
            ArgumentError: An argument has a value or a type that cannot be used.
            StorageError: The catalog's file cannot be used.
        """
        name, tags = check_name("name", name), check_tags(tags)
        if not isinstance(dataset, Dataset) or (reference := dataset.reference) is None:
            raise ArgumentError(
                f"`dataset` must be a TabularDataset or a FileDataset, got a {type_name(dataset)}. "
                "Write a DataFrame to Parquet, and register `TabularDataset.from_parquet_files`."
            )
        if upload_to is not None:
            folder = locations.join(locations.absolute(upload_to, "upload_to"), name)
            reference = uploaded(reference, folder)
        entry = {
            "description": str(description),
            "tags": tags,
            "reference": reference.to_json(),
            "fingerprint": reference.fingerprint(),
            "files": len(reference.sizes),
            "size": sum(reference.sizes),
        }
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        with self._transaction(writing=True) as database:
            latest = next(reversed(_select(database, name)), None)
            if latest is not None and dataclasses.replace(latest, **entry) == latest:  # type: ignore[arg-type]
                return latest
            row = name, latest.version + 1 if latest else 1, json.dumps({**entry, "created": now})
            database.execute("INSERT INTO datasets VALUES (?, ?, ?)", row)
        return _version(*row)

    def get(self, name: str, version: int | None = None, **functions: Any) -> Dataset:
        """Opens a dataset, and warns if its files have changed since it was registered.

        Args:
            name: The name under which it was registered.
            version: The version's number. The default is the latest.
            **functions: The functions that a catalog cannot store: `decode` for a FileDataset, or
                `connect` for a query. An Iceberg table that needs its catalog's credentials is
                passed as `table`. Text files that need an `encoding` can get it here.

        Returns:
            A TabularDataset or a FileDataset.

        Raises:
            ArgumentError: There is no such name or version, or the dataset needs a function.
            StorageError: The dataset's files are gone.
        """
        return self.entry(name, version).open(**functions)

    def entry(self, name: str, version: int | None = None) -> DatasetVersion:
        """Looks up one version without opening its files.

        Args:
            name: The name under which it was registered.
            version: The version's number. The default is the latest.

        Returns:
            What the catalog stores about that version.

        Raises:
            ArgumentError: The catalog has no such name or version.
        """
        where, how = f"The catalog {self.path} has no dataset", "Catalog().register(name, dataset)"
        return chosen_version(self.versions, name, version, (ArgumentError, where, how))

    def versions(self, name: str | None = None) -> list[DatasetVersion]:
        """Lists the catalog.

        Args:
            name: The dataset to list. The default is all datasets.

        Returns:
            The versions, sorted by name and then oldest first.

        Raises:
            StorageError: The catalog's file cannot be used.
        """
        if not self.path.exists():
            return []
        with self._transaction(writing=False) as database:
            return _select(database, name)

    def __repr__(self) -> str:
        return f"<Catalog: {self.path}>"

    def _repr_html_(self) -> str:
        return table(*versions_table(self.versions()))

    @contextlib.contextmanager
    def _transaction(self, *, writing: bool) -> Iterator["sqlite3.Connection"]:
        import sqlite3  # which Spark's executors may be unable to import; see `orcalike/__init__`

        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            database = sqlite3.connect(self.path, timeout=_LOCK_TIMEOUT_S, isolation_level=None)
            with contextlib.closing(database), database:
                # At once, so that two writers cannot choose the same version.
                database.execute("BEGIN IMMEDIATE" if writing else "BEGIN")
                if (found := _format_of(database)) > FORMAT_VERSION:
                    raise StorageError(too_new(self.path, found, FORMAT_VERSION))
                if writing and not found:
                    database.execute(f"CREATE TABLE {_TABLE}")
                    database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
                yield database
        except StorageError:
            raise
        except (sqlite3.Error, OSError) as error:
            raise StorageError(
                f"Cannot use {self.path} as a catalog ({error}). Choose another file with "
                f"`Catalog(path)` or {locations.HOME_VARIABLE}."
            ) from None


def named_input(name: str, **functions: Any) -> Dataset:
    """Opens the dataset that `orcalike submit --input NAME=DATASET` gave to this job.

    Outside such a job, it opens the catalog's latest dataset of that name.

    Args:
        name: The name of the input.
        **functions: The functions that a catalog cannot store: `decode` for a FileDataset, or
            `connect` for a query.

    Returns:
        A TabularDataset or a FileDataset.

    Raises:
        ArgumentError: There is no such input or dataset.
    """
    given = json.loads(os.environ.get(INPUTS_VARIABLE, "{}"))
    if name in given:
        return DatasetVersion(**given[name]).open(**functions)
    if not (catalog := Catalog()).versions(name):
        raise ArgumentError(
            f"This program has no input {name!r}{f', only {listing(given)}' * bool(given)}. Run it "
            f"with `orcalike submit --input {name}=DATASET`, or register a dataset of that name."
        )
    return catalog.get(name, **functions)


def versions_table(versions: list[DatasetVersion]) -> tuple[list[str], list[list[Any]]]:
    rows = [
        [x.name, x.version, x.created, x.reference["kind"], x.files, pairs(x.tags), x.description]
        for x in versions
    ]
    return ["Dataset", "Version", "Created", "Kind", "Files", "Tags", "Description"], rows


def _format_of(database: "sqlite3.Connection") -> int:
    return database.execute("PRAGMA user_version").fetchone()[0]


def _select(database: "sqlite3.Connection", name: str | None) -> list[DatasetVersion]:
    query = "SELECT * FROM datasets WHERE name = coalesce(?, name) ORDER BY name, version"
    rows = database.execute(query, [name]) if _format_of(database) else ()
    return [_version(*row) for row in rows]


def _version(name: str, version: int, entry: str) -> DatasetVersion:
    return DatasetVersion(name=name, version=version, **json.loads(entry))
