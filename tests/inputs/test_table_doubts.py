"""Which column is the label, and which rows are samples."""

import numpy as np
import pytest

import knowmat as km
from knowmat.inputs import open_inputs

pytestmark = pytest.mark.filterwarnings("error")
TWO_LABELS = "class,age,fare,target\n3,22,7.25,0\n1,38,71.3,1\n"


def test_two_label_columns_are_asked_about(table):
    with pytest.raises(km.InvalidInput, match=r"'class' and 'target' .* --label COLUMN"):
        table(TWO_LABELS)
    for label in ("target", "Target", 4, "4"):
        assert table(TWO_LABELS, label=label) == ([[3, 22, 7.25], [1, 38, 71.3]], [0, 1])
    assert table(TWO_LABELS, label="none") == ([[3, 22, 7.25, 0], [1, 38, 71.3, 1]], [None] * 2)
    with pytest.raises(km.InvalidInput, match=r"no column 'fate'.* class, age, fare, target"):
        table(TWO_LABELS, label="fate")


def test_a_column_that_only_spells_the_label_out_raises_no_question(table):
    assert table("a,label,class\n1,0,cat\n2,1,dog\n3,0,cat\n") == ([[1], [2], [3]], [0, 1, 0])


def test_any_column_can_be_the_label(table):
    assert table("a,species\n1,iris\n2,rose\n", label="species") == ([[1], [2]], ["iris", "rose"])
    assert table("7,1.5,2\n3,0.5,1\n", label=1) == ([[1.5, 2], [0.5, 1]], [7, 3])


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        ("-1 +1", [-1, 1]),
        ("24.0 21.6", [24.0, 21.6]),
        ("24 21,6", [24.0, 21.6]),
        ("1.0 0.0", [1, 0]),
        ("cat dog", ["cat", "dog"]),
        ("12345678901234567891 NA", [12345678901234567891, None]),
    ],
)
def test_labels_are_kept_as_written(table, cells, labels):
    found = table("a;target\n" + "".join(f"1;{cell}\n" for cell in cells.split()))[1]
    assert repr(found) == repr(labels)


def test_arrays_and_data_sets_keep_their_labels_too(tmp_path):
    for y in ([24.0, 21.6], [-1, 1], ["cat", "dog"]):
        np.savez(tmp_path / "a.npz", x=np.ones((2, 3)), y=y)
        assert repr([sample.label for sample in open_inputs(tmp_path / "a.npz")]) == repr(y)
        pairs = list(zip(np.ones((2, 3)), np.array(y), strict=True))
        assert repr([sample.read().label for sample in open_inputs(pairs)]) == repr(y)


@pytest.mark.parametrize(
    "content",
    [
        "id,a,b\n1,1,2\n2,3,4\nTotal,4,6\n",
        "id,a,b\n1,1,2\n2,3,4\nSumme,4,6\n",
        "id,a,b\n1,1,2\nSubtotal,1,2\n2,3,4\nGrand total:,4,6\n",
        "name,a,b\nann,1,2\nbob,3,4\nMean,2,3\n",
        "a,b\n1,2\n3,4\nTOTAL,6\n",
    ],
)
def test_a_total_is_left_out_and_said_so(table, content):
    with pytest.warns(RuntimeWarning, match="Line [34] .* is left out"):
        assert table(content)[0] == [[1, 2], [3, 4]]


def test_a_sample_that_only_looks_like_a_total_is_kept(table):
    assert table("a,class\n1,good\n5,average\n9,average\n")[0] == [[1], [5], [9]]
    assert table("a,b\n1,0\n0,0\n0,1\n0,0\n1,1\n")[0][-1] == [1, 1]
    with pytest.warns(RuntimeWarning, match="Line 4 .* If it is no sample"):
        assert len(table("a,b\n1,2\n3,4\n4,6\n")[0]) == 3


@pytest.mark.parametrize(
    "top", ["400,410,420,430", "2019,2020,2021,2022", "4000,3998.1,3996.2,3994"]
)
def test_a_numeric_header_is_asked_about(table, tmp_path, top):
    content = f"{top}\n.1,.2,.3,.4\n.2,.3,.4,.5\n"
    with pytest.raises(km.InvalidInput, match=r"Line 1 .* --header or --no-header"):
        table(content)
    assert table(content, header=True)[0] == [[0.1, 0.2, 0.3, 0.4], [0.2, 0.3, 0.4, 0.5]]
    assert open_inputs(tmp_path / "t.csv", header=True)[0].columns == tuple(top.split(","))
    assert len(table(content, header=False)[0]) == 3


def test_a_first_row_that_is_only_evenly_spaced_is_kept_with_a_warning(table):
    with pytest.warns(RuntimeWarning, match="may be a header"):
        assert len(table("2,4,6,8\n5,1,9,2\n3,3,0,7\n")[0]) == 3


def test_spaces_divide_cells_or_thousands_but_are_never_guessed(table):
    with pytest.raises(km.InvalidInput, match="'1 200 300', could be one number or 3"):
        table("1 200 300\n4 500 600\n")
    with pytest.raises(km.InvalidInput, match="could be one number or 3"):
        table("a b c\n1 200 300\n4 500 600\n")
    assert table("1 200 300\n4  50 6.5\n")[0] == [[1, 200, 300], [4, 50, 6.5]]
    assert table("income\n1 200 300\n4 500\n")[0] == [[1200300], [4500]]


@pytest.mark.parametrize("cell", ["10²", "10⁻³", "1½", "3₂", "①", "1.5¹"])
def test_raised_and_other_special_digits_are_not_plain_ones(table, cell):
    with pytest.raises(km.InvalidInput, match=r"Line 2 .* not a finite number"):
        table(f"a,b\n{cell},3\n4,5\n")


def test_an_encoding_can_be_named(table, tmp_path):
    content = "возраст;доход\n1;2\n".encode("cp1251")
    assert table(content, encoding="cp1251")[0] == [[1, 2]]
    assert open_inputs(tmp_path / "t.csv", encoding="cp1251")[0].columns == ("возраст", "доход")
    (tmp_path / "t.txt").write_bytes("猫\n".encode("shift_jis"))
    assert open_inputs(tmp_path / "t.txt", encoding="shift_jis")[0].read().data == "猫"
    for encoding, message in (("utf-8", "Line 1 .* not utf-8"), ("cp12511", "a name such as")):
        with pytest.raises(km.InvalidInput, match=message):
            table(content, encoding=encoding)


def test_lines_are_counted_through_comments_blanks_and_quoted_breaks(table):
    rows = '"ann\nlee",1,2\n\n# a note\n' * 40
    with pytest.raises(km.InvalidInput, match=r"Line 163 .* 'b'"):
        table(f'"Iris" data\nname,a,b\n{rows}bob,3\n')
