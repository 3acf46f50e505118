"""Delimited files in the forms in which well-known data sets are published."""

import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orcalike import ArgumentError, DataError, OrcalikeWarning
from orcalike.datasets import TabularDataset


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (tmp_path / "table").write_text(content)
        table = TabularDataset.from_delimited_files(tmp_path / "table", **options).to_arrow()
        return [table.column_names, *map(list, zip(*table.to_pydict().values(), strict=True))]

    with warnings.catch_warnings(action="error", category=OrcalikeWarning):
        yield read


@pytest.mark.parametrize("header", ["age,job\n", "age, job\n"])
@pytest.mark.parametrize("null", ["?", " ?"])
def test_spaces_after_commas_below_any_header(read, header, null):
    rows = read(f"{header}39, State-gov\n54, ?\n", null_values=[null])
    assert rows == [["age", "job"], [39, "State-gov"], [54, None]]


def test_spaces_that_are_part_of_a_value_stay(read):
    assert read('id,text\n1," a "\n2," b "\n')[1:] == [[1, " a "], [2, " b "]]
    assert read("id,text\n1, a\n2,b\n3,? \n", null_values="?")[1:] == [
        [1, " a"],
        [2, "b"],
        [3, None],
    ]


def test_columns_that_are_aligned_with_spaces_and_tabs(read):
    housing = " 0.00632  18.00  24.00 \n 0.02731   0.00  21.60\n"
    with pytest.raises(DataError, match="looks like a row of data"):
        read(housing)
    for options in ({}, {"separator": " "}, {"separator": r"\s+"}):
        assert read(housing, header=False, **options)[1:] == [[0.00632, 18, 24], [0.02731, 0, 21.6]]
    cars = '18.0   8   3504.\t"car\ta"\n15.0   8   3693.\t"car  b"\n'
    rows = [[18, 8, 3504, "car\ta"], [15, 8, 3693, "car  b"]]
    assert read(cars, header=False)[1:] == rows
    assert read(f"mpg cylinders weight name\n{cars}") == [
        ["mpg", "cylinders", "weight", "name"],
        *rows,
    ]


def test_double_colons(read):
    movies = '1::Heat (1995)::Action|Crime\n2::Babe, The: Part 2::Comedy|Drama\n3::"a::b"::War\n'
    for options in ({}, {"separator": "::"}):
        assert read("1::1193::5\n1::661::3\n", header=False, **options)[1:] == [
            [1, 1193, 5],
            [1, 661, 3],
        ]
        titles = [row[1] for row in read(movies, header=False, **options)[1:]]
        assert titles == ["Heat (1995)", "Babe, The: Part 2", "a::b"]
    with pytest.raises(ArgumentError, match="must be plain text"):
        read(movies, separator=r"\t+")


@pytest.mark.parametrize(
    ("content", "separator"),
    [
        ("name age\nAnn 31\nBob 45\n", r"\s+"),
        ("name  town\nAnn   Bonn\nBob   Rome\n", r"\s+"),
        ("Housing in 1978, by tract\n1.5 2 3\n2.5 3 4\n4.5 1 2\n", r"\s+"),
        ("Ratings\n1::2::3\n4::5::6\n7::8::9\n", "::"),
    ],
)
def test_what_may_be_columns_is_asked_about(read, content, separator):
    with pytest.raises(DataError, match="may be one column of text, or") as asked:
        read(content, header=True)
    assert f"'{separator}'` for the columns" in str(asked.value)
    assert len(read(content, separator=separator, header=False, skip_rows=1)[0]) > 1


@pytest.mark.parametrize(
    "lines",
    [
        ["city", "New York", "Los Angeles", "San Diego"],
        ["full name", "Ann Lee", "Bob Ray"],
        ["street address", "12 Main St", "5 Oak Ave"],
        ["type", "std::map", "std::set", "std::list"],
        ["pixels", "-1 2 -3", "4 -5 6"],
    ],
)
def test_one_column_of_text_stays_one(read, lines):
    assert read("\n".join(lines)) == [[line] for line in lines]


def test_header_true_is_not_overruled(read):
    names = ["text", "column_2", "column_3"]
    assert read("text,,\nhi,1,2\nho,3,4\n", header=True) == [names, ["hi", 1, 2], ["ho", 3, 4]]
    with pytest.warns(OrcalikeWarning, match="If it is a title, pass `skip_rows=1`"):
        assert read("text,,\na,b,c\nd,e,f\n", header=True) == [names, [*"abc"], [*"def"]]
        assert read("text,,\nhi,NA,\nho,3,4\nha,5,6\n", header=True)[1] == ["hi", None, None]
    with pytest.raises(DataError, match="line 2: 2 fields where the table has 1"):
        read("x\na,2\nb,4\n", header=True)
    with pytest.warns(OrcalikeWarning, match="line 1: this is skipped as a title.*`header=True`"):
        read("text,,\na,b,c\nd,e,f\n")


@pytest.mark.parametrize("title", ["Prices\n", "Prices,,,\n", "Prices,,,\nSource,,,\n,,,\n"])
@pytest.mark.parametrize("names", ["name,a,b,c", "name,2019,2020,2021"])
def test_header_true_still_finds_the_header_below_a_title(read, title, names):
    rows = read(f"{title}{names}\n" + "tea,1,2,3\n" * 3, header=True)
    assert rows == [names.split(","), *[["tea", 1, 2, 3]] * 3]


def test_the_advice_for_a_title_without_a_header_works(read):
    rows = "25, Private, 40\n38, Local-gov, 50\n28, Private, 40\n"
    with pytest.raises(DataError, match=r"line 2: .*`header=False`.*`header=True, skip_rows=1`"):
        read(f"|Held-out rows\n{rows}")
    assert read(f"|Held-out rows\n{rows}", header=False) == read(rows, header=False)
    for doubtful in ("Prices,,\ntea,1,2\njam,3,4\n", "Prices\n\ntea\njam\n"):
        with pytest.warns(OrcalikeWarning, match="line 1: .* If it is a title, pass `skip_rows=1`"):
            assert len(read(doubtful, header=False)) == 4


def test_a_short_first_row_is_no_title(read):
    content = "7\n1;2\n3;4\n"
    with pytest.raises(DataError, match="line 1: 1 field where the table has 2"):
        read(content, header=False)
    assert read(content, header=False, bad_rows="pad")[1:] == [[7, None], [1, 2], [3, 4]]
    assert read(content, header=False, bad_rows="skip")[1:] == [[1, 2], [3, 4]]


def test_quoted_line_breaks_whose_lines_have_many_commas(read):
    note = "Shelf 9, north, bay\n 100"
    rows = read(f'id,note,needs,ok\n1,a,tape,YES\n2,"{note}","nails, glue, tape",YES\n')
    assert rows[2] == [2, note, "nails, glue, tape", "YES"]
    with pytest.warns(
        OrcalikeWarning, match="line 3: a quoted field holds lines that look like rows"
    ):
        assert read('id,text\n1,"a, b"\n2,"Steps:\n3, then stir"\n')[2] == [
            2,
            "Steps:\n3, then stir",
        ]


@given(
    st.lists(st.text('a1 :"\t,\n', max_size=6).map("x{}x".format), min_size=1, max_size=6),
    st.sampled_from([("::", "::"), ("§", "§"), ("||", "||"), (" ", "   "), (r"\s+", " \t ")]),
)
def test_quoted_text_survives_any_separator(tmp_path_factory, texts, separators):
    option, written = separators
    quoted = ['"' + value.replace('"', '""') + '"' for value in texts]
    path = tmp_path_factory.mktemp("csv") / "table"
    path.write_text("".join(f"{n}{written}{value}{written}z\n" for n, value in enumerate(quoted)))
    dataset = TabularDataset.from_delimited_files(
        path, separator=option, header=False, multiline=True
    )
    assert list(dataset.to_arrow().to_pydict().values()) == [
        list(range(len(texts))),
        texts,
        ["z"] * len(texts),
    ]
