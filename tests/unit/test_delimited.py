"""Delimited files, as people and programs really save them."""

import csv
import gzip
import io
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orcalike import ArgumentError, DataError, OrcalikeWarning, StorageError
from orcalike.datasets import TabularDataset
from orcalike.datasets.formats import csv_rows, text
from orcalike.datasets.formats.csv_dialect import CsvOptions, Dialect

PLAIN = "zip,name,price,count\n01067,René,1.5,3\n80331,Zoë,1234.25,\n"
ROWS = [
    {"zip": "01067", "name": "René", "price": 1.5, "count": 3},
    {"zip": "80331", "name": "Zoë", "price": 1234.25, "count": None},
]
GERMAN = "zip;name;price;count\r\n01067;René;1,5;3\r\n80331;Zoë;1.234,25;\r\n"
SAVED_AS = {
    "plain": PLAIN.encode(),
    "no last line end": PLAIN.rstrip().encode(),
    "tabs": PLAIN.replace(",", "\t").encode(),
    "bars": PLAIN.replace(",", "|").encode(),
    "spaces after commas": PLAIN.replace(",", ", ").encode(),
    "byte order mark": PLAIN.encode("utf-8-sig"),
    "utf-16": PLAIN.encode("utf-16"),
    "utf-16 without a mark": PLAIN.encode("utf-16-be"),
    "old mac line ends": PLAIN.replace("\n", "\r").encode(),
    "german excel": GERMAN.encode("cp1252"),
    "declared separator": f"sep=;\r\n{GERMAN}".encode("cp1252"),
    "empty rows": PLAIN.replace("\n", "\n\n,,,\n").encode(),
    "title": f"Prices, December\n\n{PLAIN}".encode(),
    "padded title": f"Prices,,,\nExported:,2026-01-01,,\n,,,\n{PLAIN}".encode(),
    "separator at each line's end": PLAIN.replace("\n", ",\n").encode(),
    "thousands": PLAIN.replace("1234.25", '"1,234.25"').encode(),
    "a word for null": PLAIN.replace("25,", "25,NA").encode(),
    "two files joined": PLAIN.replace("\n80331", "\nzip,name,price,count\n80331").encode(),
    "gzip": gzip.compress(PLAIN.encode()),
}


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "table.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return TabularDataset.from_delimited_files(path, **options).to_arrow().to_pylist()

    return read


@pytest.mark.parametrize("form", SAVED_AS)
def test_ordinary_forms_need_no_option(read, form):
    assert read(SAVED_AS[form]) == ROWS


def test_the_sms_spam_collection(sms_spam_csv):
    table = TabularDataset.from_delimited_files(sms_spam_csv).to_pandas()
    assert len(table) == 5572
    assert table["v1"].value_counts().to_dict() == {"ham": 4825, "spam": 747}
    assert table["v2"][0].startswith("Go until jurong point, crazy..")
    assert table["v2"].str.contains("£").any()


@given(
    st.lists(st.text('ab ,;"\n\r\té\\', max_size=8).map("x{}".format), min_size=1, max_size=12),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.integers(1, 60),
)
def test_any_text_survives_in_blocks_of_any_size(tmp_path_factory, texts, separator, quoting, size):
    rows = [{"id": number, "text": value, "end": 0.5} for number, value in enumerate(texts)]
    writer = csv.DictWriter(output := io.StringIO(), rows[0], delimiter=separator, quoting=quoting)
    writer.writeheader()
    writer.writerows(rows)
    path = tmp_path_factory.mktemp("csv") / "table.csv"
    path.write_bytes(output.getvalue().encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(csv_rows, "_BLOCK_CHARACTERS", size)
        dataset = TabularDataset.from_delimited_files(path, multiline=True)
        assert dataset.to_arrow().to_pylist() == rows


def test_quoted_line_breaks_and_sparks_backslashes(read):
    assert (
        read('id,text\n1,"Dear Ann,\nthanks, Bob"\n2,ok\n')[0]["text"] == "Dear Ann,\nthanks, Bob"
    )
    assert read('id,text\n1,"a \\"b\\", c"\n')[0]["text"] == 'a "b", c'
    assert read('id\ttext\n1\t"Hi" she said\n2\tok\n')[0]["text"] == '"Hi" she said'


@pytest.mark.parametrize(
    ("content", "message", "option", "first_row"),
    [
        (
            'id,text\n1,"stray\n2,middle\n3,inch"\n4,ok\n',
            "line 2: a quoted field runs on to line 4.*`quote=None`",
            {"quote": None},
            {"id": 1, "text": '"stray'},
        ),
        (
            'id,text\n1,"stray\n2,ok\n',
            "line 2: a field opens with a quote.*`quote=None`",
            {"quote": None},
            {"id": 1, "text": '"stray'},
        ),
        (
            "id;size\n1;1.234\n",
            r"line 2: '1\.234' in column 'size'.*`decimal=','`",
            {"decimal": ","},
            {"id": 1, "size": 1234},
        ),
        (
            "5.1,setosa\n4.9,setosa\n",
            "line 1:.*looks like a row of data.*`header=False`",
            {"header": False},
            {"column_1": 5.1, "column_2": "setosa"},
        ),
        (
            "a,b\n1,2\n\n3,4,5\n6,7\n",
            "line 4: 3 fields where the table has 2.*`bad_rows='skip'`",
            {"bad_rows": "skip"},
            {"a": 1, "b": 2},
        ),
        (
            "имя;город\nИван;Москва\nПётр;Казань\n".encode("cp1251"),
            "is not in UTF-8. It may be in 'cp1251'",
            {"encoding": "cp1251"},
            {"имя": "Иван", "город": "Москва"},
        ),
    ],
)
def test_an_ambiguous_file_names_its_line_and_the_option(read, content, message, option, first_row):
    with pytest.raises(DataError, match=rf"table\.csv.*{message}"):
        read(content)
    assert read(content, **option)[0] == first_row


def test_a_value_far_down_decides_the_type(read, monkeypatch):
    monkeypatch.setattr(csv_rows, "_BLOCK_CHARACTERS", 1000)
    rows = read("a,b,c\n" + "1,2,3\n" * 2000 + f"007,2.5,{2**63}\n")
    assert (rows[0], rows[-1]) == (
        {"a": "1", "b": 2.0, "c": "3"},
        {"a": "007", "b": 2.5, "c": str(2**63)},
    )
    assert read(f"id,country\n{2**63 - 1},NA\n1,DE\n")[0] == {"id": 2**63 - 1, "country": "NA"}


def test_a_stray_word_among_numbers_is_warned_of(read):
    content = "id,age\n1,30\n2,?\n3,41\n"
    with pytest.warns(OrcalikeWarning, match=r"line 3: column 'age'.*`null_values=\['\?'\]`"):
        assert read(content)[0]["age"] == "30"
    assert [row["age"] for row in read(content, null_values="?")] == [30, None, 41]


def test_totals_units_and_amounts_are_not_silently_data(read):
    content = "item,price\n,EUR\ntea,2\njam,3\nTotal,5\n\n"
    with pytest.warns(OrcalikeWarning) as caught:
        read(content)
    totals, units = (str(warning.message) for warning in caught)
    assert re.search(r"line 5: .*totals.*`skip_lines=\[-1\]`", totals)
    assert re.search(r"line 2: .*'EUR'.*`skip_lines=\[2\]`", units)
    assert [row["price"] for row in read(content, skip_lines=[2, -1])] == [2, 3]
    with pytest.warns(OrcalikeWarning, match=r"because of '\$2\.50'.*without currency"):
        read("item,price\ntea,$2.50\n")


def test_a_folder_with_markers_other_orders_and_wider_types(tmp_path):
    files = {
        "part-2.csv": "a,b\n1,10\n",
        "part-10.csv": "b;a\nx7;2,5\n",
        "empty.csv": "",
        "_SUCCESS": "",
        ".part-2.csv.crc": "\0\1",
        "README.md": "# Data",
        "_temporary/part-3.csv": "a,b\n9,9\n",
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
    expected = [{"a": 1.0, "b": "10"}, {"a": 2.5, "b": "x7"}]
    for paths in (tmp_path, f"{tmp_path}/part-*.csv", f"file://{tmp_path}/**/*.csv"):
        assert TabularDataset.from_delimited_files(paths).to_arrow().to_pylist() == expected

    (tmp_path / "part-11.csv").write_text("a,c\n1,2\n")
    with pytest.raises(DataError, match=r"part-11\.csv lacks the columns 'b'"):
        TabularDataset.from_delimited_files(tmp_path).to_arrow()
    with pytest.raises(StorageError, match=re.escape(f"no file at {tmp_path}/*.tsv")):
        TabularDataset.from_delimited_files(f"{tmp_path}/*.tsv")


def test_limits_and_files_that_are_no_table(read, monkeypatch):
    assert len(read("id,text\n1," + "x" * 2**21 + "\n")[0]["text"]) == 2**21
    for content, message in [
        (b"", "is empty"),
        (b"PK\x03\x04rest", "Excel workbook"),
        (gzip.compress(PLAIN.encode() * 99)[:-20], "damaged or cut short"),
        ("1,René ist müde\n".encode() * 99 + b"2,K\xf6ln\n", "Name its encoding"),
        ("名前,住所\n山田,東京\n".encode("shift_jis"), "is not in UTF-8"),
        ("a,b\n1,é\n".encode() * 999 + b"2,\xff\n", "Name its encoding"),
        (b"a,b\n" + b"1,2\n" * 2**18 + b"1,\xe8\n", "not valid utf-8.*Name its encoding"),
    ]:
        with pytest.raises(DataError, match=message):
            read(content)
    with pytest.raises(ArgumentError, match="`header` must be one of"):
        read(PLAIN, header=0)
    monkeypatch.setattr(text, "MAX_CHARACTERS", 1000)
    with pytest.raises(DataError, match="line 2: a row is longer than the limit"):
        read("id,text\n1," + "x" * 2000 + "\n")


def test_well_formed_quotes_never_reach_the_python_parser(read, monkeypatch):
    monkeypatch.delattr(csv_rows._Parser, "_parse_with_python")
    monkeypatch.setattr(csv_rows, "_BLOCK_CHARACTERS", 5000)
    content = "id,text\n" + '1,"a, ""b""\r\nand more"\n2,5" nail\n3,6" nail\n' * 300 + 'x,""'
    with pytest.warns(OrcalikeWarning, match="line 1202: column 'id'"):
        texts = [row["text"] for row in read(content)]
    assert texts == ['a, "b"\r\nand more', '5" nail', '6" nail'] * 300 + [None]


@given(st.text('ab,"\n\r ', min_size=1, max_size=14))
@settings(max_examples=1000)
def test_arrow_takes_only_what_python_reads_alike(block):
    dialect = Dialect(encoding="utf-8", separator=",", quote='"', names=("a", "b"))
    arrow, python = (
        csv_rows._Parser("f", io.StringIO(), dialect, CsvOptions(multiline=True)) for _ in range(2)
    )
    if (rows := arrow._parse_with_arrow(block)) is not None:
        expected = python._parse_with_python(block)
        assert (rows.table, rows.lines.tolist()) == (expected.table, expected.lines.tolist())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-32"])
def test_unicode_is_read_after_a_megabyte_of_ascii(read, encoding):
    names = ["x" * 2000] * 600 + ["René from Köln", "Señor Müller paid 5 €"] * 500
    content = "id,name\n" + "".join(f"1,{name}\n" for name in names)
    assert [row["name"] for row in read(content.encode(encoding))] == names


WORDS = {
    "cp1250": "Łódź Kraków Gdańsk Wrocław Dvořák Plzeň Šťastný Győr Pécs",
    "cp1251": "Москва Иван я",
    "cp1252": "Köln Größe Hélène Noël España Malmö Søren £5 €7 Conceição",
    "cp1254": "İstanbul Şişli Kırıkkale",
    "utf-8": "Zoë Łódź 東京 я 😀",
}


@pytest.mark.parametrize("encoding", WORDS)
@given(data=st.data())
@settings(max_examples=30)
def test_a_code_page_is_read_correctly_or_asked_for(tmp_path_factory, encoding, data):
    names = data.draw(st.lists(st.sampled_from(WORDS[encoding].split()), min_size=1))
    path = tmp_path_factory.mktemp("text") / "names.csv"
    names = ["plain"] * data.draw(st.sampled_from([0, 30_000])) + names
    path.write_text("id,name\n" + "".join(f"1,{name}\n" for name in names), encoding)
    try:
        table = TabularDataset.from_delimited_files(path).to_arrow()
    except DataError as error:
        assert "Name its encoding" in str(error) and encoding != "utf-8"
        table = TabularDataset.from_delimited_files(path, encoding=encoding).to_arrow()
    assert table["name"].to_pylist() == names
