"""JSON, Parquet and SQL, and what can be done with any TabularDataset."""

import datetime
import gzip
import json
import sqlite3

import fsspec
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import sqlalchemy
from hypothesis import given
from hypothesis import strategies as st
from sqlalchemy.orm import sessionmaker

from orcalike import ArgumentError, DataError, OrcalikeWarning
from orcalike.datasets import TabularDataset
from orcalike.datasets.formats import json_stream

ROWS = [
    {"id": 2**62 + 1, "name": "Zoë", "tags": [1.0, 2.5], "at": {"x": 1}},
    {"id": 2, "name": None, "tags": [], "at": {"x": 2}},
]
LINES = "\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS)


@pytest.fixture
def read_json(tmp_path):
    def read(content, **options):
        path = tmp_path / "rows.json"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return TabularDataset.from_json_files(path, **options).to_arrow().to_pylist()

    return read


@pytest.mark.parametrize(
    "content",
    [
        LINES,
        LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        gzip.compress(LINES.encode()),
        json.dumps(ROWS, indent=2).encode("utf-16"),
        "".join(json.dumps(row, indent=2) for row in ROWS),
    ],
    ids=["lines", "windows", "gzip", "array", "objects"],
)
def test_ordinary_json(read_json, content):
    assert read_json(content) == ROWS


@given(
    st.lists(
        st.fixed_dictionaries({"n": st.integers(-(10**9), 10**9), "t": st.text()}), min_size=2
    ),
    st.integers(1, 30),
    st.sampled_from([None, 1]),
)
def test_json_survives_reads_of_any_size(tmp_path_factory, rows, size, indent):
    path = tmp_path_factory.mktemp("json") / "rows.json"
    path.write_text(json.dumps({"count": 123456, "data": rows}, indent=indent))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_stream, "_PIECE_CHARACTERS", size)
        assert TabularDataset.from_json_files(path, records="data").to_arrow().to_pylist() == rows


def test_a_folder_of_objects_whose_fields_grow(tmp_path):
    for number, row in enumerate([{"a": 1}, {"b": "x", "a": 2.5}]):
        (tmp_path / f"{number}.json").write_text(json.dumps(row, indent=1))
    table = TabularDataset.from_json_files(tmp_path).to_arrow()
    assert table.to_pylist() == [{"a": 1.0, "b": None}, {"a": 2.5, "b": "x"}]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"a": 1}\n{"a": 2,}\n{"a": 3}', "line 2: this is not valid JSON"),
        ('[{"a": 1},\n{"a": 2}', "line 2: this is not valid JSON.*EOF"),
        ('{"a": 1}\n\n{"a": [1]}', r"line 3: column 'a' has the value \[1\].*column_types"),
        ('{"a": 1.5}\n{"a": true}', "line 2: column 'a' has the value True"),
        ('{"a": 99999999999999999999}', "line 1: column 'a'.*column_types"),
        ("[1, 2]", "line 1: a row must be an object"),
        ('{"data": [{"a": 1}]}', "`records='data'`"),
        ('{"a":' + "[" * 60 + "]" * 60 + "}", "deeper than the limit of 50"),
        ('{"a":' + "[" * 10**6, "deeper than the limit of 50"),
    ],
    ids=range(9),
)
def test_bad_json_names_its_line(read_json, content, message):
    with pytest.raises(DataError, match=rf"rows\.json.*{message}"):
        read_json(content)


def test_column_types_settle_mixed_json(read_json):
    rows = read_json('{"a": 1}\n{"a": "x"}', column_types={"a": "string"})
    assert rows == [{"a": "1"}, {"a": "x"}]


def test_parquet_with_partitions_and_a_schema_that_grew(tmp_path):
    tables = {
        "day=1": pa.table({"a": pa.array([1], pa.int8()), "b.c": ["x"]}),
        "day=2": pa.table({"new": [True], "a": [2**40]}),
    }
    for folder, table in tables.items():
        (tmp_path / folder).mkdir()
        pq.write_table(table, tmp_path / folder / "part.parquet")
    dataset = TabularDataset.from_parquet_files(tmp_path)
    assert dataset.to_arrow().to_pylist() == [
        {"a": 1, "b.c": "x", "new": None, "day": 1},
        {"a": 2**40, "b.c": None, "new": True, "day": 2},
    ]
    assert dataset.keep_columns("day").to_arrow().to_pydict() == {"day": [1, 2]}
    (tmp_path / "day=2" / "broken.parquet").write_text("a,b")
    with pytest.raises(DataError, match=r"broken\.parquet cannot be read as Parquet"):
        TabularDataset.from_parquet_files(tmp_path).to_arrow()


def test_a_filesystem_of_fsspec():
    fsspec.filesystem("memory").pipe("/bucket/rows/0.csv", b"a,b\n1,x\n")
    dataset = TabularDataset.from_delimited_files("memory://bucket/rows/*.csv")
    assert dataset.to_arrow().to_pylist() == [{"a": 1, "b": "x"}]


def test_a_query_binds_its_parameters_and_changes_nothing(tmp_path):
    def connect():
        return sqlite3.connect(tmp_path / "shop.db")

    with connect() as connection:
        connection.execute("create table sale (who, price)")
        connection.executemany("insert into sale values (?, ?)", [("a", 1)] * 5000 + [("a", 2.5)])

    def sales_of(who):
        return TabularDataset.from_sql_query(
            "select price from sale where who = ?", connect, parameters=[who]
        ).to_pandas()

    assert sales_of("a' or '1'='1").shape == (0, 1)
    with pytest.raises(DataError, match="must be a SELECT"):
        TabularDataset.from_sql_query("delete from sale", connect).to_arrow()
    assert sales_of("a")["price"].tolist() == [1.0] * 5000 + [2.5]
    with pytest.raises(DataError, match="no such table: sales"):
        TabularDataset.from_sql_query("select * from sales", connect).to_arrow()
    with pytest.raises(ArgumentError, match="must be a function that opens a connection"):
        TabularDataset.from_sql_query("select 1", connection)


@pytest.fixture
def numbers(tmp_path):
    for part in range(3):
        ids = range(400 * part, 400 * part + 400)
        pd.DataFrame({"id": ids, "x": 0.5}).to_csv(tmp_path / f"{part}.csv", index=False)
    return TabularDataset.from_delimited_files(tmp_path)


def ids(dataset):
    return dataset.to_arrow()["id"].to_pylist()


def test_splits_are_disjoint_complete_and_repeatable(numbers):
    train, test = numbers.random_split(0.75, seed=1)
    assert sorted(ids(train) + ids(test)) == list(range(1200))
    assert 840 < len(ids(train)) < 960
    assert ids(train.keep_columns("id")) == ids(numbers.random_split(0.75, seed=1)[0])
    assert ids(train) != ids(numbers.random_split(0.75, seed=2)[0])
    unseeded = numbers.random_split(0.5)
    assert sorted(ids(unseeded[0]) + ids(unseeded[1])) == list(range(1200))


def test_take_keep_and_drop(numbers, tmp_path):
    assert ids(numbers.take(450)) == list(range(450))
    assert numbers.take(0).to_pandas().shape == (0, 2)
    assert numbers.keep_columns(["x", "id"]).schema.names == ["x", "id"]
    assert numbers.drop_columns("id").schema.names == ["x"]
    with pytest.raises(DataError, match="Did you mean 'id'"):
        numbers.drop_columns("ID").to_arrow()
    (tmp_path / "2.csv").unlink()  # which `take` never opens
    assert len(ids(numbers.take(800))) == 800


def test_pandas_gets_integers_with_nulls_exactly(tmp_path):
    (tmp_path / "ids.csv").write_text(f"id,name\n{2**62 + 1},a\n,b\n")
    assert TabularDataset.from_delimited_files(tmp_path).to_pandas()["id"][0] == 2**62 + 1


def test_a_parquet_file_that_has_gone_is_a_data_error(tmp_path):
    pq.write_table(pa.table({"a": [1]}), path := tmp_path / "rows.parquet")
    dataset = TabularDataset.from_parquet_files(path)
    path.unlink()
    with pytest.raises(DataError, match=r"rows\.parquet.*must stay in place"):
        dataset.to_arrow()


def test_json_text_of_which_some_is_written_as_numbers(tmp_path, read_json):
    content = '[{"t": "Up", "in": {"t": [300, "a"]}}, {"t": 1776}, {"t": 1.10}, {"t": "b"}]'
    assert [row["t"] for row in read_json(content)] == ["Up", "1776", "1.10", "b"]
    assert read_json(content)[0]["in"] == {"t": ["300", "a"]}
    (tmp_path / "more.json").write_text('{"t": 9}\n{"t": 8}\n')
    with pytest.warns(OrcalikeWarning, match="'t' is read as text, .* such as 'Up' and 9"):
        assert TabularDataset.from_json_files(tmp_path).to_arrow()["t"][0].as_py() == "9"


@pytest.mark.parametrize("orient", ["columns", "index", "split"])
def test_a_table_in_one_object_is_not_taken_for_a_row(read_json, orient):
    content = pd.DataFrame({"a": [1, 2, 3], "b": [4, 5, 6]}).to_json(orient=orient)
    with pytest.raises(DataError, match=r"single object.*orient='records'"):
        read_json(content)
    assert read_json(f"[{content}]") == [json.loads(content)]
    assert read_json('[{"items": [{"a": 1}]}]') == [{"items": [{"a": 1}]}]


@pytest.mark.parametrize("kind", ["dicts", "rows", "connection", "engine", "session"])
def test_any_kind_of_connection_gives_the_rows(kind):
    def connect():
        if kind in ("dicts", "rows"):
            connection = sqlite3.connect(":memory:")
            as_dict = lambda *row: dict(reversed(dict(sqlite3.Row(*row)).items()))  # noqa: E731
            connection.row_factory = as_dict if kind == "dicts" else sqlite3.Row
            return connection
        engine = sqlalchemy.create_engine("sqlite://")
        return {"connection": engine.connect, "session": sessionmaker(engine)}.get(
            kind, lambda: engine
        )()

    dataset = TabularDataset.from_sql_query("SELECT ? id, ':x' name", connect, parameters=[7])
    assert dataset.to_arrow().to_pylist() == [{"id": 7, "name": ":x"}]


def test_int96_timestamps_are_instants_in_any_year(tmp_path):
    times = [datetime.datetime(year, 12, 31, tzinfo=datetime.UTC) for year in (1600, 9999)]
    nested = [{"n": 1, "times": [time]} for time in times]
    table = pa.table({"tags": [["a"], []], "nested": nested, "time": times})
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    pq.write_table(table, tmp_path / "a.parquet", **options)
    assert TabularDataset.from_parquet_files(tmp_path).to_arrow().to_pylist() == table.to_pylist()


@pytest.mark.skipif(int(pa.__version__.partition(".")[0]) < 21, reason="it cannot write views")
def test_parquet_with_views(tmp_path):
    pq.write_table(pa.table({"a": pa.array(["x"] * 9, pa.string_view())}), tmp_path / "a.parquet")
    halves = TabularDataset.from_parquet_files(tmp_path).random_split(0.5)
    assert [x for half in halves for x in half.to_arrow()["a"].to_pylist()] == ["x"] * 9


def test_parquet_with_a_repeated_name(tmp_path):
    pq.write_table(pa.table([[1], [2]], names=["a", "a"]), tmp_path / "a.parquet")
    with pytest.raises(DataError, match="several columns named 'a'"):
        TabularDataset.from_parquet_files(tmp_path).to_arrow()
