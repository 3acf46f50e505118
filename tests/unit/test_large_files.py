"""Large files are read in parts, and input past a limit is refused before it fills the memory."""

import csv
import gzip
import io
import json

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orcalike import DataError
from orcalike.datasets import TabularDataset
from orcalike.datasets.formats import csv_rows, scanning, text


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(scanning, "_PART_BYTES", 500)


@given(
    st.lists(st.text('a,"\n\ré', max_size=9).map("x{}".format), min_size=4, max_size=30),
    st.integers(10, 60),
    st.booleans(),
)
def test_any_text_survives_parts_of_any_size(tmp_path_factory, texts, size, with_inches):
    rows = [{"id": number, "text": value} for number, value in enumerate(texts)]
    writer = csv.DictWriter(output := io.StringIO(), rows[0])
    writer.writeheader()
    if with_inches:  # after which an even number of quotes is inside a field
        output.write('-1,5" nail\r\n')
    writer.writerows(rows)
    path = tmp_path_factory.mktemp("csv") / "table.csv"
    path.write_bytes(output.getvalue().encode("utf-8-sig"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scanning, "_PART_BYTES", size)
        dataset = TabularDataset.from_delimited_files(path, multiline=True, encoding="utf-8")
        assert dataset.to_arrow().to_pylist()[with_inches:] == rows


def test_parts_share_their_types_and_keep_their_line_numbers(tmp_path, small_parts):
    lines = ["Prices", "", "id;price", *(f"{n};1.234" for n in range(400)), "400;2,5", "Total;9"]
    (path := tmp_path / "a.csv").write_text("\n".join(lines))
    dataset = TabularDataset.from_delimited_files(path, skip_lines=[304, -1])
    assert len(dataset._lazy_table.tasks) > 5
    assert dataset.to_arrow().to_pydict() == {
        "id": [n for n in range(401) if n != 300],
        "price": [1234.0] * 399 + [2.5],
    }
    lines[303] = "300;1;1"
    path.write_text("\n".join(lines))
    with pytest.raises(DataError, match="line 304: 3 fields"):
        TabularDataset.from_delimited_files(path).to_arrow()


@pytest.mark.parametrize("form", ["lines", "objects", "array", "gzip", "utf-16"])
def test_only_what_can_be_cut_is_cut(tmp_path, small_parts, form):
    rows = [{"id": n, "title": 1776 if n == 290 else f"é{n}"} for n in range(300)]
    lines = "\n".join(json.dumps(row, indent=1 if form == "objects" else None) for row in rows)
    content = {
        "array": json.dumps(rows, indent=1).encode(),
        "gzip": gzip.compress(lines.encode()),
        "utf-16": lines.encode("utf-16"),
    }.get(form, lines.encode())
    (tmp_path / "a.json").write_bytes(content)
    dataset = TabularDataset.from_json_files(tmp_path)
    assert dataset.to_arrow().to_pylist() == [{**row, "title": str(row["title"])} for row in rows]
    assert form == "objects" or (len(dataset._lazy_table.tasks) > 5) == (form == "lines")


def test_cutting_a_file_changes_no_random_split(tmp_path, small_parts):
    for name in "ab":
        (tmp_path / f"{name}.csv").write_text("id\n" + "".join(f"{n}\n" for n in range(1000)))
    expected = []
    for file in range(2):  # as the releases that read a file in one task drew them
        ids = np.flatnonzero(np.random.default_rng((5, 0, file)).random(1000) < 0.7)
        expected += ids[np.random.default_rng((5, 1, file)).random(len(ids)) >= 0.5].tolist()
    dataset = TabularDataset.from_delimited_files(tmp_path).random_split(0.7, 5)[0]
    assert len(dataset._lazy_table.tasks) > 10
    assert dataset.random_split(0.5, 5)[1].to_arrow()["id"].to_pylist() == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a" + "," * 200_000, "more than the limit of 100,000 columns"),
        ("a" + ";b" * 200_000, "more than the limit of 100,000 columns"),
        ("a,b\n1,2\n" + "," * 200_000 + "3", "line 3: .* limit of 100,000 columns"),
        ('a,b\n1,"open\n' + "x\n" * 2000, "line 2: a quote is open after 1,000 lines"),
        ("\n" * 200_000 + "a,b\n", "limit of 100,000 empty lines"),
    ],
    ids=range(5),
)
def test_limits_of_delimited_files(tmp_path, monkeypatch, content, message):
    monkeypatch.setattr(csv_rows, "_MAX_LINES_IN_A_ROW", 1000)
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(content.encode()))
    with pytest.raises(DataError, match=message):
        TabularDataset.from_delimited_files(tmp_path).to_arrow()


@given(st.lists(st.lists(st.text('a,"\n\ré', max_size=5), min_size=1, max_size=5), min_size=1))
def test_the_fields_of_the_widest_row_are_counted(rows):
    csv.writer(written := io.StringIO()).writerows(rows)
    content = f'{written.getvalue()}3" wide\n'.encode()
    assert csv_rows._most_fields(content, ",", '"') == max(map(len, rows))


def test_an_old_arrow_never_gets_a_row_with_too_many_fields(tmp_path, monkeypatch):
    monkeypatch.setattr(csv_rows, "_ARROW_OVERFLOWS", True)
    monkeypatch.setattr(csv_rows.pacsv, "read_csv", None)
    (tmp_path / "a.csv").write_text("a,b\n" + '1,"2,3"\n' * 5 + "4,5,6\n")
    with pytest.raises(DataError, match="line 7"):
        TabularDataset.from_delimited_files(tmp_path).to_arrow()


def test_separators_inside_quotes_are_no_columns(tmp_path):
    (tmp_path / "a.csv").write_text(f'"{"0; " * 200_000}",1\n' * 2)
    table = TabularDataset.from_delimited_files(tmp_path, header=False).to_arrow()
    assert table.shape == (2, 2)


def test_json_keyed_by_ids_is_refused_or_read_as_a_map(tmp_path, monkeypatch):
    rows = [{"id": n, "scores": {f"user{n}": n}} for n in range(2000)]
    for number in range(4):  # no one file has too many keys
        (tmp_path / f"{number}.json").write_text(json.dumps(rows[number::4]))
    with pytest.raises(DataError, match=r"under 'scores' have 2,000 different keys.*column_types"):
        TabularDataset.from_json_files(tmp_path).to_arrow()
    for kind, first in [
        ("string", '{"user0": 0}'),
        (pa.map_(pa.string(), pa.int64()), [("user0", 0)]),
    ]:
        table = TabularDataset.from_json_files(tmp_path, column_types={"scores": kind}).to_arrow()
        assert (table.num_rows, table["scores"][0].as_py()) == (2000, first)

    (path := tmp_path / "wide").write_text(json.dumps([row["scores"] for row in rows]))
    with pytest.raises(DataError, match="the rows have 2,000 different keys"):
        TabularDataset.from_json_files(path).to_arrow()
    path.write_text(json.dumps([dict.fromkeys(map(str, range(2000)), 1)] * 2))
    assert TabularDataset.from_json_files(path).to_arrow().shape == (2, 2000)
    monkeypatch.setattr(text, "MAX_COLUMNS", 1999)
    with pytest.raises(DataError, match="limit of 1,999 columns"):
        TabularDataset.from_json_files(path).to_arrow()


def test_a_preview_does_not_expand_a_compressed_file(tmp_path):
    for name, rows in [("small", 10), ("large", 5 * 2**20)]:
        (tmp_path / name).write_bytes(gzip.compress(b"a,b\n" + b"1,2\n" * rows, 1))
    small, large = (TabularDataset.from_delimited_files(tmp_path / x) for x in ("small", "large"))
    assert "a (int64)" in small._repr_html_()
    assert "read at first use" in large._repr_html_()
