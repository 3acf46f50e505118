"""A lazy collection of files, each of which gives one row or several."""

import contextlib
import copy
import functools
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import pyarrow as pa

from orcalike.data.blocks import Block, BlockStore
from orcalike.data.columns.bad_rows import is_of_rows
from orcalike.data.columns.python_values import CONVERSION_ERRORS, to_arrow_array
from orcalike.data.sources.base import FILE, UNREADABLE, LazyBlocks, ProvidesSource, TableSource
from orcalike.datasets.lazy_table import LazyTable, LazyTableSource, ReadTask, conform, widened
from orcalike.datasets.lineage import describe_origin
from orcalike.datasets.local_paths import LocalPaths
from orcalike.datasets.reference import Reference
from orcalike.errors import DataError, StorageError, UserCodeError, blaming_user_code
from orcalike.io import locations
from orcalike.io.files import File
from orcalike.io.listing import Paths
from orcalike.shipping.serialization import SerializedCode, serialize
from orcalike.utils import checks, markup
from orcalike.utils.checks import format_bytes, type_name
from orcalike.utils.grouping import grouped_by_size

if TYPE_CHECKING:
    import ray

Decoder = Callable[[str, bytes], Any]
Code = SerializedCode[Decoder] | None

_FILES_TO_LEARN_TYPES = 8
_FILES_SHOWN = 5
_MOST_UNREADABLE_IN_HEAD = 100
_PART_BYTES = 4 * 2**20
_FEW_ROWS = 16  # in a file that may be read again for each of them


class FileDataset(ProvidesSource):
    """A reference to files, which workers read as they need them.

    Where the decoded rows are too large for the cluster's memory, nothing is stored: each
    epoch reads the files again.

    Example:
        >>> def decode(path, content):
        ...     image = np.asarray(Image.open(io.BytesIO(content)))
        ...     return {"image": image, "label": "cat" in path}
        >>> est.fit(FileDataset.from_files("photos/**/*.jpg", decode), feature_cols="image")
    """

    def __init__(
        self, files: list[File], decode: Decoder | None, reference: Reference | None = None
    ) -> None:
        self._files, self._decode, self.reference = files, decode, reference

    @classmethod
    def from_files(cls, paths: Paths, decode: Decoder | None = None) -> Self:
        """Lists the files without reading them.

        Args:
            paths: Files, directories or globs, as local paths or URIs.
            decode: A function `decode(path, content)`. It returns a dict for one row, or `None` to
                leave the file out. For several rows it returns a list of dicts, a pandas DataFrame
                or an Arrow table. It must give the same number of rows each time. Without it, the
                columns are `path` and `content`.

        Returns:
            The dataset.

        Raises:
            ArgumentError: An argument has a value or a type that cannot be used.
            StorageError: A path matches no file.
        """
        if decode is not None:
            checks.check_function(decode, "decode", "path", "content")
        reference = Reference.to_files("files", paths, (), {"decode": checks.function_name(decode)})
        return cls(reference.files, decode, reference)

    @property
    def paths(self) -> list[str]:
        """The local paths or URIs of the files, in the order of the rows."""
        return [file.address for file in self._files]

    @property
    def size(self) -> int:
        """The size of all files together, in bytes."""
        return sum(file.size for file in self._files)

    def download(self, target: locations.Location, *, overwrite: bool = False) -> list[Path]:
        """Copies the files to a local disk, after checking that all of them fit.

        Args:
            target: A local directory.
            overwrite: Whether existing files may be replaced.

        Returns:
            The paths of the copies.

        Raises:
            StorageError: A file exists already, or the disk is too small.
        """
        folder = Path(locations.local_path(target, "target"))
        destinations = [folder / name for name in self._distinct_names()]
        if not overwrite and (taken := next((p for p in destinations if p.exists()), None)):
            raise StorageError(
                f"{taken} exists. Choose another directory, or pass `overwrite=True`."
            )
        free = shutil.disk_usage(next(p for p in (folder, *folder.parents) if p.exists())).free
        if self.size > free:
            raise StorageError(
                f"The files take {format_bytes(self.size)}, and the disk of {folder} has "
                f"{format_bytes(free)} free. Nothing was written. Choose a larger disk, or pass "
                "the dataset to `fit`, which streams it."
            )
        for file, destination in zip(self._files, destinations, strict=True):
            file.copy_to(destination)
        return destinations

    def local_paths(
        self, cache_size: int | str = "1g", cache_dir: locations.Location | None = None
    ) -> LocalPaths:
        """Gives local paths to code that opens files itself.

        A remote file is fetched when you take its path, and deleted when its space is needed for
        others. Use each path as you get it, and do not collect the paths in a list.

        Args:
            cache_size: The most disk space that each process uses.
            cache_dir: A local directory for the cache. The default is the system's temporary
                directory.

        Returns:
            A sequence of paths. A data creator may capture it.

        Raises:
            ArgumentError: A file is larger than `cache_size`.
        """
        parent = None if cache_dir is None else locations.local_path(cache_dir, "cache_dir")
        return LocalPaths(self._files, checks.check_bytes("cache_size", cache_size), parent)

    def to_ray(self) -> "ray.data.Dataset":
        """Converts the dataset for Ray Data, calling `orcalike.init()` if necessary.

        Returns:
            A lazy Ray Dataset of the decoded rows.

        Raises:
            DataError: `decode` returned something that is not a row.
        """
        return self._source().lazy_table.to_ray()

    def as_source(self) -> TableSource:
        return self._source()

    def __len__(self) -> int:
        return len(self._files)

    def __repr__(self) -> str:
        return f"<FileDataset: {checks.counted(len(self), 'file')}, {format_bytes(self.size)}>"

    def _repr_html_(self) -> str:
        facts = {"Files": f"{len(self):,}", "Size": format_bytes(self.size)}
        rows = [(file, format_bytes(file.size)) for file in self._files[:_FILES_SHOWN]]
        card = markup.card("FileDataset", {**facts, **describe_origin(self)})
        return card + markup.table(["First files", "Size"], rows)

    def _distinct_names(self) -> list[str]:
        names = [file.name for file in self._files]
        if len(set(names)) < len(names):  # several directories were given, so keep them apart
            paths = [f"/{file.path}" for file in self._files]
            root = os.path.commonpath(paths)
            names = [os.path.relpath(path, root) for path in paths]
        if len(set(names)) < len(names):  # the same path, in several stores
            names = [f"{number}/{file.name}" for number, file in enumerate(self._files)]
        if escaping := [name for name in names if ".." in name.split("/")]:
            raise StorageError(f"The name {escaping[0]!r} would lead out of the target directory.")
        return names

    def _source(self) -> "_FileSource":
        code = serialize(self._decode, {"decode": self._decode}) if self._decode else None
        schema = pa.schema([])
        raw = decoded = most_rows = 0
        stride = max(len(self._files) // _FILES_TO_LEARN_TYPES, 1)
        # Directories often differ, so the sample is spread out. It grows until it has a row.
        spread = (file for start in range(stride) for file in self._files[start::stride])
        failures: list[UserCodeError] = []
        for sampled, file in enumerate(spread, 1):
            try:
                table = _read_file(file, self._decode)
            except UserCodeError as error:  # which the real reading raises or skips
                failures.append(error)
                if not len(schema) and len(failures) == min(len(self), _FILES_TO_LEARN_TYPES):
                    raise failures[0] from failures[0].__cause__
                continue
            schema = widened(schema, table.schema, file)
            raw += file.size
            decoded += table.nbytes
            most_rows = max(most_rows, table.num_rows)
            if len(schema) and sampled >= _FILES_TO_LEARN_TYPES:
                break
        if not len(schema):
            raise (
                failures[0]
                if failures
                else DataError("`decode` returned no row for any file. Check what it returns.")
            )
        return _FileSource(self._files, code, schema, decoded / max(raw, 1), most_rows)


class _FileSource(LazyTableSource):
    """The decoded rows of a FileDataset.

    A sample of the files gives `growth`, the size of the rows over that of the files, and the
    `most_rows` of one file.
    """

    def __init__(
        self, files: list[File], code: Code, schema: pa.Schema, growth: float, most_rows: int
    ) -> None:
        self._files = files
        self._code = code
        self._most_rows = most_rows
        self._sizes = [int(file.size * growth) + 1 for file in files]
        tasks = []
        for group in grouped_by_size(range(len(files)), _PART_BYTES, self._sizes.__getitem__):
            read = functools.partial(_read_group, code, [files[number] for number in group])
            tasks.append(ReadTask(read, sum(self._sizes[number] for number in group)))
        super().__init__(LazyTable(schema, tuple(tasks)))

    def lazy_blocks(self, columns: Sequence[str]) -> LazyBlocks | None:
        if self._most_rows > _FEW_ROWS:
            return None
        schema = self.lazy_table.select([*columns, *self._marks]).schema
        reads = [functools.partial(_read_one, self._code, file, schema) for file in self._files]
        return LazyBlocks(reads=reads, size=sum(self._sizes))

    @contextlib.contextmanager
    def blocks(self, columns: Sequence[str], store: BlockStore) -> Iterator[Iterator[Block]]:
        with super().blocks([*columns, *self._marks], store) as blocks:
            yield blocks

    def head(self, columns: Sequence[str], rows: int) -> pa.Table:
        if not self._marks:
            return super().head(columns, rows)
        head = super().head([*columns, *self._marks], rows + _MOST_UNREADABLE_IN_HEAD)
        return head.filter(head[UNREADABLE].is_null()).select(list(columns)).slice(0, rows)

    @property
    def schema(self) -> pa.Schema:
        return pa.schema(x for x in self.lazy_table.schema if x.name not in self._marks)

    def with_origins(self) -> "_FileSource":
        return self._with_field(FILE)

    def marking_unreadable(self) -> "_FileSource":
        return self._with_field(UNREADABLE)

    @property
    def _marks(self) -> list[str]:
        """The columns that every block has, and the schema does not."""
        return [UNREADABLE] if UNREADABLE in self.lazy_table.schema.names else []

    def _with_field(self, name: str) -> "_FileSource":
        source = copy.copy(self)
        schema = self.lazy_table.schema.append(pa.field(name, pa.string()))
        source.lazy_table = LazyTable(schema, self.lazy_table.tasks)
        return source


def _read_one(code: Code, file: File, schema: pa.Schema) -> pa.Table:
    try:
        table = _read_file(file, code.loaded if code else None)
        if FILE in schema.names and table.num_columns:
            table = table.append_column(FILE, pa.repeat(str(file), len(table)))
        return conform(table, schema, file)
    except (DataError, UserCodeError) as error:
        if UNREADABLE not in schema.names or not is_of_rows(error):
            raise
        return conform(pa.table({UNREADABLE: [str(error)]}), schema, file)


def _read_group(code: Code, files: list[File], schema: pa.Schema) -> Iterator[pa.Table]:
    yield pa.concat_tables(_read_one(code, file, schema) for file in files).combine_chunks()


def _read_file(file: File, decode: Decoder | None) -> pa.Table:
    content = file.read()
    if decode is None:
        return pa.table({"path": [file.address], "content": pa.array([content], pa.large_binary())})
    with blaming_user_code(f"`decode`, on {file},"):
        rows = decode(file.address, content)
    if isinstance(rows, pa.Table):
        return rows
    try:
        if checks.is_instance(rows, "pandas", "DataFrame"):
            return pa.table({str(name): to_arrow_array(rows[name]) for name in rows.columns})
        rows = [] if rows is None else [rows] if isinstance(rows, Mapping) else list(rows)
        names = dict.fromkeys(name for row in rows for name in row.keys())  # noqa: SIM118
        return pa.table({name: to_arrow_array([row.get(name) for row in rows]) for name in names})
    except (*CONVERSION_ERRORS, AttributeError) as error:
        raise DataError(
            f"For {file}, `decode` returned a {type_name(rows)} that is not a row ({error}). "
            "Return a dict of numbers, strings and NumPy arrays, or a list of such dicts."
        ) from None
