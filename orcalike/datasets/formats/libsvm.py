"""A table in LIBSVM's format, which scikit-learn parses, with the columns that Spark gives it."""

import functools
import io
from collections.abc import Iterator

import pyarrow as pa
from sklearn.datasets import load_svmlight_file

from orcalike.data.columns.python_values import sparse_vectors
from orcalike.datasets.formats import scanning, text
from orcalike.datasets.lazy_table import LazyTable, conform, widened
from orcalike.errors import DataError, reported_as
from orcalike.io.files import File


def scan_libsvm(files: list[File], num_features: int | None, zero_based: bool) -> LazyTable:
    schema, size, tasks = pa.schema([]), 0, []

    def read(file: File, part: scanning.FilePart, wanted: pa.Schema) -> Iterator[pa.Table]:
        yield conform(_parsed(file, part, size, zero_based)[0], wanted, file)

    for file in files:
        rows = {}
        for part in scanning.cut(file, "utf-8"):
            table, width = _parsed(file, part, num_features, zero_based)
            schema, size = widened(schema, table.schema, file), max(size, width)
            rows[part] = table.num_rows
        tasks += scanning.read_tasks(file, rows, functools.partial(read, file))
    return LazyTable(schema, tuple(tasks))


def _parsed(
    file: File, part: scanning.FilePart, size: int | None, zero_based: bool
) -> tuple[pa.Table, int]:
    with text.open_text(file, "utf-8", part) as lines:
        content = io.BytesIO(lines.read().replace("\r", "\n").encode())
    failure = f"{file} is not in LIBSVM's format, or needs another `zero_based` or `num_features`"
    with reported_as(DataError, failure, ValueError, OverflowError):
        matrix, labels, queries = load_svmlight_file(
            content, n_features=size, zero_based=zero_based, query_id=True
        )
        columns = {"label": labels, "features": sparse_vectors(matrix)}
        return pa.table(columns | ({"qid": queries} if len(queries) else {})), matrix.shape[1]
