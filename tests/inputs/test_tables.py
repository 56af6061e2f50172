import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

import knowmat as km
from knowmat.inputs import open_inputs

CLEAN = "âge,income,ratio,label\n34,52000.5,-0.25,1\n51,1234.25,1.655,0\n"
SEMICOLONS = CLEAN.replace(",", ";")
ROWS = [[34, 52000.5, -0.25], [51, 1234.25, 1.655]]
FORMS = {
    "clean": CLEAN,
    "semicolons": SEMICOLONS,
    "decimal commas": SEMICOLONS.replace(".", ","),
    "quoted commas": 'âge,income,ratio,label\n34,"52000,5","-0,25",1\n51,"1234,25","1,655",0',
    "thousands": "âge;income;ratio;label\n34;52.000,5;−0,25;1\n51;1\u00a0234,25;1,655;0\n",
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", " , "),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "windows-1252": CLEAN.encode("cp1252"),
    "windows line ends": CLEAN.replace("\n", "\r\n"),
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,,,\n"),
    "title": "Loans, 2024\n\n" + CLEAN,
    "padded title": "Loans;;;\n" + SEMICOLONS,
    "title that is a number": "2024\n" + CLEAN,
    "separator line": "sep=;\n" + SEMICOLONS,
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "repeated header": CLEAN.replace("\n51", "\nâge,income,ratio,label\n51"),
    "pandas index": ",âge,income,ratio,label\n0,34,52000.5,-0.25,1\n1,51,1234.25,1.655,0\n",
    "numpy header": "# " + CLEAN,
    "everything": ("Loans\n\n" + SEMICOLONS.replace(".", ","))
    .replace("\n", "\r\n")
    .encode("utf-8-sig"),
}


def samples(folder, content):
    (folder / "t.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    return open_inputs(folder / "t.csv")


def values(folder, content):
    return [sample.read().data.tolist() for sample in samples(folder, content)]


@pytest.mark.filterwarnings("ignore:.*Windows-1252")
@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_as_the_clean_table(tmp_path, form):
    found = samples(tmp_path, FORMS[form])
    assert [(s.name, s.label) for s in found] == [("t.csv[0]", 1), ("t.csv[1]", 0)]
    assert [sample.read().data.tolist() for sample in found] == ROWS
    assert found[0].read().columns == ("âge", "income", "ratio")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("1,2\n3,4\n", [[1, 2], [3, 4]]),
        ("1,5;2,5\n3;4\n", [[1.5, 2.5], [3, 4]]),
        ("0,1,2\n0.5,1.5,2.5\n", [[0.5, 1.5, 2.5]]),
        ("x,y\n1,2\n", [[1, 2]]),
        ("x1,x2,y\n1,2,0\n", [[1, 2]]),
        ("dose\n1.250\n", [[1.25]]),
        ("id,a,class\nann,1e-3,cat\nbob,2,dog\n", [[0.001], [2]]),
        ("name,2020,2021\nann,1.5,2\nbob,3,4\n", [[1.5, 2], [3, 4]]),
    ],
)
def test_headers_are_told_from_data(tmp_path, content, expected):
    assert values(tmp_path, content) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a;b\n1,234;5\n", "Line 2 .* 'a'.* could be 1.234 or 1234"),
        ("a;b\n1.234;5\n", "could be 1.234 or 1234"),
        ("a,b\n1,5,2,5\n3,5,4,5\n", "decimal comma"),
        ("a,b\n1,2\n3,4\n5,6,7\n", "Line 4 .* 3 cells"),
        ("a,b\n1,2\n3\n", "Line 3 .* 'b'"),
        ("1,n/a,3\n4,5,6\n", "Line 1 .* 'n/a'"),
        ("a,b\nn/a,n/a\n4,5\n", "Line 2 .* 'n/a'"),
        ("a,b\n1,1e999\n", "not a finite number"),
        ("a,b,city\n1,2,Oslo\n", "'city' .* 'Oslo'"),
        ("a,b\n1,2\nb,a\n2,1\n", "Line 3 .* another order"),
        ("a,b\n", "no rows"),
        ("", "no rows"),
    ],
)
def test_a_doubtful_table_names_the_cause(tmp_path, content, message):
    with pytest.raises(km.InvalidInput, match=message):
        values(tmp_path, content)


def test_a_bad_row_fails_alone(tmp_path):
    found = samples(tmp_path, "a,b\n1,2\n3,\n5,6\n")
    assert [found[i].read().data.tolist() for i in (0, 2)] == [[1, 2], [5, 6]]


def test_tables_of_one_run_must_agree_on_their_columns(tmp_path):
    for name, text in {"a": "age,dose,label", "b": "id,Age,Dose", "c": "7,8"}.items():
        (tmp_path / f"{name}.csv").write_text(f"{text}\n{'1,2' if name == 'c' else '1,2,3'}\n")
    assert len(open_inputs(tmp_path)) == 4
    (tmp_path / "d.csv").write_text("dose,age\n1,2\n")
    with pytest.raises(km.InvalidInput, match=r"'dose' in d\.csv\[0\] and 'age' in a\.csv"):
        open_inputs(tmp_path)


@given(
    rows=st.lists(st.tuples(*[st.floats(allow_nan=False, allow_infinity=False)] * 3), max_size=5),
    style=st.sampled_from([",.", ";.", ";,", ",,", "\t.", "\t,", "|."]),
    header=st.booleans(),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_the_csv_module_writes_comes_back(tmp_path, rows, style, header, quoting):
    rows = [*map(list, rows), [0.5, 1.0, 2.0]]
    writer = csv.writer(text := io.StringIO(), delimiter=style[0], quoting=quoting)
    writer.writerows([["a; b", "c, d", 'e "f"']] * header)
    writer.writerows([[repr(value).replace(".", style[1]) for value in row] for row in rows])
    assert values(tmp_path, text.getvalue()) == rows


def test_a_first_row_of_missing_values_is_not_a_header(tmp_path):
    (tmp_path / "t.csv").write_text("NA,NA,3\n4,5,6\n7,8,9\n")
    first, second, _ = open_inputs(tmp_path / "t.csv")
    assert second.columns is None and second.read().data.tolist() == [4, 5, 6]
    with pytest.raises(km.InvalidInput, match="Line 1"):
        first.read()
