"""What other engines write into Delta and Iceberg tables, and Python's libraries do not."""

import datetime
import json
import pickle
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from lakehouse import commit, iceberg_table
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
from pyiceberg.typedef import Record

from orcalike import DataError
from orcalike.datasets import TabularDataset

DAY = datetime.date(2026, 1, 5)


def field(name, kind, **metadata):
    return {"name": name, "type": kind, "nullable": True, "metadata": metadata}


def struct(*fields):
    return {"type": "struct", "fields": list(fields)}


def array(kind):
    return {"type": "array", "elementType": kind, "containsNull": True}


def read_delta(folder, stored, fields, features=(), mapping=None, **options):
    """A table of one file, whose log is written as Delta's protocol has it."""
    (folder / "_delta_log").mkdir()
    pq.write_table(stored, path := folder / "part.parquet", store_schema=False, **options)
    features = [*features, *["columnMapping"] * bool(mapping)]
    protocol = {"minReaderVersion": 3, "minWriterVersion": 7}
    protocol |= {"readerFeatures": features, "writerFeatures": features}
    metadata = {
        "id": "table",
        "format": {"provider": "parquet", "options": {}},
        "schemaString": json.dumps(struct(*fields)),
        "partitionColumns": [],
        "configuration": {"delta.columnMapping.mode": mapping} if mapping else {},
    }
    add = {"path": path.name, "size": path.stat().st_size, "partitionValues": {}}
    add |= {"modificationTime": 0, "dataChange": True}
    commit(folder, {"protocol": protocol}, {"metaData": metadata}, {"add": add})
    return TabularDataset.from_delta(folder).to_arrow()


@pytest.mark.parametrize("feature", ["typeWidening", "typeWidening-preview"])
@pytest.mark.parametrize(
    ("old", "kind", "new", "expected"),
    [
        ("byte", pa.int8(), "long", -7),
        ("integer", pa.int32(), "double", 2.0**31 - 1),
        ("float", pa.float32(), "double", 0.5),
        ("integer", pa.int32(), "decimal(12,2)", Decimal(2**31 - 1)),
        ("long", pa.int64(), "decimal(21,1)", Decimal(2**62 + 1)),
        ("short", pa.int16(), "decimal(10,0)", Decimal(5)),
        ("decimal(4,1)", pa.decimal128(4, 1), "decimal(9,3)", Decimal("12.5")),
        ("date", pa.date32(), "timestamp_ntz", datetime.datetime(9999, 1, 5)),
    ],
)
def test_widened_types(tmp_path, feature, old, kind, new, expected):
    value = int(expected) if pa.types.is_integer(kind) else expected
    changes = {"delta.typeChanges": [{"fromType": old, "toType": new}]}
    stored = pa.table(
        {"a": pa.array([value, None], kind), "b": pa.array([[value], None], pa.list_(kind))}
    )
    fields = [field("a", new, **changes), field("b", array(new))]
    table = read_delta(tmp_path, stored, fields, [feature, "timestampNtz"])
    assert table.to_pydict() == {"a": [expected, None], "b": [[expected], None]}


def mapped(name, kind, number):
    ids = {"delta.columnMapping.id": number, "delta.columnMapping.physicalName": f"col-{number}"}
    return field(name, kind, **ids)


def stored_as(name, kind, number):
    return pa.field(name, kind, metadata={"PARQUET:field_id": str(number)})


def test_what_deltalake_cannot_open_is_sent_to_spark(tmp_path):
    from pyspark.ml.linalg import VectorUDT

    stored, changes = pa.table({"a": [1]}), ["typeWidening", "deletionVectors"]
    for name, kind, features in [
        ("vectors", VectorUDT().jsonValue(), []),
        ("Wide", "long", changes),
    ]:
        (tmp_path / name).mkdir()
        with pytest.raises(DataError, match=rf"{name} \(.+\)\. Read it with `spark.read"):
            read_delta(tmp_path / name, stored, [field("a", kind)], features)


@pytest.mark.parametrize("int96", [False, True])
@pytest.mark.parametrize("mapping", ["id", "Id", "name", "Name", "NAME"])
def test_mapped_columns(tmp_path, mapping, int96):
    time = datetime.datetime(2026, 1, 5, tzinfo=datetime.UTC)
    # By id, the names in a file mean nothing. These would swap the first two columns.
    names = (
        ["col-2", "col-1", "x", "y"]
        if mapping.lower() == "id"
        else [f"col-{n}" for n in range(1, 5)]
    )
    inner = pa.struct([stored_as(names[3], pa.timestamp("us", "UTC"), 4)])
    kinds = [pa.int64(), pa.int64(), pa.list_(inner)]
    schema = pa.schema(map(stored_as, names, kinds, [1, 2, 3]))
    stored = pa.table([[1], [2], [[{names[3]: time}]]], schema=schema)
    stored = stored.append_column("_change_type", pa.nulls(1, pa.string()))  # which has no id
    visits = mapped("visits", array(struct(mapped("at", "timestamp", 4))), 3)
    fields = [mapped("a", "long", 1), mapped("b", "long", 2), visits]
    table = read_delta(tmp_path, stored, fields, (), mapping, use_deprecated_int96_timestamps=int96)
    assert table.to_pylist() == [{"a": 1, "b": 2, "visits": [{"at": time}]}]


@pytest.mark.parametrize(
    ("value", "in_manifest"),
    [
        ("north", "north"),
        ("", ""),
        (0, 0),
        (False, False),
        (DAY, 20458),
        (datetime.datetime(1970, 1, 1, 0, 0, 1), 10**6),
        (Decimal("1.50"), Decimal("1.50")),
    ],
    ids=repr,
)
@pytest.mark.parametrize("form", ["optional", "required", "in a struct"])
def test_a_partition_value_that_is_only_in_the_manifest(tmp_path, value, in_manifest, form):
    value = {"it": value} if form == "in a struct" else value
    by = pa.field("by", pa.scalar(value).type, nullable=form != "required")
    table = iceberg_table(
        tmp_path, pa.table([[1], [value]], schema=pa.schema([("id", "int64"), by]))
    )
    with table.update_spec() as spec:
        spec.add_identity("by.it" if form == "in a struct" else "by")
    schema = pa.schema([stored_as("id", pa.int64(), 1)])
    pq.write_table(pa.table([[2]], schema=schema), path := f"{tmp_path}/migrated.parquet")
    file = DataFile.from_args(
        content=DataFileContent.DATA,
        file_path=path,
        file_format=FileFormat.PARQUET,
        partition=Record(in_manifest),
        record_count=1,
        file_size_in_bytes=1,
    )
    file.spec_id = 1
    with table.transaction() as change, change.update_snapshot().fast_append() as append:
        append.append_data_file(file)
    dataset = TabularDataset.from_iceberg(table)
    assert dataset.to_arrow().sort_by("id").to_pydict() == {"id": [1, 2], "by": [value, value]}
    sent = pickle.loads(pickle.dumps(dataset._lazy_table))
    assert sent.to_arrow() == dataset.to_arrow()
    assert dataset.keep_columns("by").to_arrow().to_pydict() == {"by": [value, value]}
