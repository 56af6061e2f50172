"""No sample is lost as a total or a header, and neither becomes a sample."""

import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import knowmat as km
from knowmat.inputs import open_inputs

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
TWO = [[1, 2], [3, 4]]


@pytest.mark.parametrize("form", ["csv", "frame"])
@pytest.mark.parametrize(
    ("ids", "last", "said"),
    [
        (["BP", "Eni", "Total"], [5, 9], "named as a summary"),
        (["1", "2", "Total"], [4, 7], "named as a summary"),
        (["1", "2", "Total"], [2, 3], "named as a summary"),
        (["1", "2", ""], [4, 6], "is the sum"),
        (["1", "2", "3b"], [4, 6], "is the sum"),
        (["1", "2", "Mean"], [4, 6], "named as a summary"),
        (["1", "2", "Sum"], [12, 155], "named as a summary"),
    ],
)
def test_a_row_stays_unless_its_name_and_its_numbers_make_it_a_total(table, form, ids, last, said):
    frame = pd.DataFrame([*TWO, last], columns=["a", "b"]).assign(id=ids)
    with pytest.warns(RuntimeWarning, match=f"{said}.* read as a sample"):
        if form == "csv":
            rows = table(frame.to_csv(index=False))[0]
        else:
            rows = [sample.read().data.tolist() for sample in open_inputs(frame)]
    assert rows == [*TWO, last]


def test_summary_words_among_the_samples_are_kept_and_said(table):
    with pytest.warns(RuntimeWarning, match=r"Line 3 .*2 more.* 'sum'"):
        rows = table("id,a\n1,5\nsum,7\ncount,9\nmean,0.001\n2,0.002\n")[0]
    assert rows == [[5], [7], [9], [0.001], [0.002]]


@pytest.mark.parametrize("name", ["Total Recall", "Sum 41"])
def test_a_longer_name_does_not_make_a_total_of_one_row(table, name):
    with pytest.warns(RuntimeWarning, match="Line 3 .* read as a sample"):
        assert table(f"name,a,b\nfoo,1,2\n{name},1,2\nbar,5,6\n")[0] == [[1, 2], [1, 2], [5, 6]]


@pytest.mark.parametrize("last", ["Average,3,21", "Sum,8,64", "sd,1,12", "Mean,2.7,21.3"])
def test_a_rounded_summary_is_a_summary(table, last):
    with pytest.warns(RuntimeWarning, match="Line 5 .* is left out"):
        assert len(table(f"id,a,b\n1,1.5,10\n2,2.5,21\n3,4.1,33\n{last}\n")[0]) == 3


@pytest.mark.parametrize(
    "content",
    [
        "id,a,b\nx,1,2\ny,3,4\nTotal sales,4,6\n",
        "id,a,b\nx,1,2\ny,3,4\nИтого,4,6\n",
        "id,a,b\nx,1,2\ny,3,4\nTotal,4,3\n",
        "id,a,b\nAll,4,6\nx,1,2\ny,3,4\n",
        "id,a,b\nx,1,2\ny,3,4\nmedian,2,3\nstd,1.41,1.41\ncount,2,2\nmax,3,4\n",
        "id,a,b\nx,1,2\ny,3,4\nTotal,,\n",
    ],
)
def test_a_summary_that_its_numbers_confirm_is_left_out(table, content):
    with pytest.warns(RuntimeWarning, match="is left out"):
        assert table(content)[0] == TWO


@given(
    rows=st.lists(st.tuples(*[st.floats(2, 1000)] * 3), min_size=2, max_size=30),
    digits=st.integers(1, 4),
    error=st.sampled_from([0, 0.2]),
)
@example(rows=[(2.26, 2, 2)] * 3 + [(2.16, 2, 2)], digits=1, error=0)
def test_a_rounded_total_is_told_from_a_wrong_one(table, rows, digits, error):
    total = np.sum(rows, axis=0) * [1, 1, 1 + error]
    frame = pd.DataFrame([*rows, total], [*range(len(rows)), "Total"], ["a", "b", "c"])
    with warnings.catch_warnings(action="ignore"):
        assert len(table(frame.round(digits).to_csv())[0]) == len(rows) + bool(error)


@pytest.mark.parametrize(
    "content",
    [
        "0,1,2\n5,3,8\n4,4,1\n",
        "0,1\n0.5,2\n3,4\n",
        "0\n0.5\n0.25\n",
        "0,1,2,0\n.5,.1,.7,1\n.3,.9,.2,0\n",
        "0,0,1,2\n1,5,3,8\n0,4,4,1\n",
        "0,0\n.5,1\n.3,0\n",
        "1,2,3\n47,117,192\n251,195,103\n",
        "1,2,1,2\n47,117,192,3\n251,195,103,9\n",
        "1,2,4\n.5,.1,.7\n.3,.9,.2\n.6,.4,.8\n",
    ],
)
def test_a_first_row_that_counts_is_asked_about(table, content):
    with pytest.raises(km.InvalidInput, match=r"Line 1 .* --header or --no-header"):
        table(content)
    rows = np.loadtxt(content.splitlines(), delimiter=",", ndmin=2).tolist()
    assert table(content, header=True)[0] == rows[1:]
    assert table(content, header=False)[0] == rows


@pytest.mark.parametrize("content", ["1,2,3\n4,5,6\n", "0,0,0\n5,3,8\n", "0,1,1,0\n1,0,0,1\n"])
def test_other_small_numbers_are_a_sample(table, content):
    assert table(content)[0] == np.loadtxt(content.splitlines(), delimiter=",").tolist()


@pytest.mark.parametrize("index", [[0, 1], [0.5, 1.5], ["x", "y"]])
def test_an_empty_first_cell_above_an_index_starts_the_header(table, index):
    with warnings.catch_warnings(action="ignore"):
        assert table(pd.DataFrame(TWO, index, [1, 2]).to_csv())[0] == TWO


@pytest.mark.parametrize("rows", [[[5], [3]], [[5, 3, 8], [4, 4, 1]]])
def test_unnamed_columns_beside_an_index_are_the_header(table, rows):
    assert table(pd.DataFrame(rows).to_csv())[0] == rows


@pytest.mark.parametrize("first", ["target", "y"])
def test_a_class_does_not_make_a_header_of_its_row(table, first):
    content = f"2,2,{first}\n3,4,n\n7,5,{first}\n"
    assert table(content, label=3) == ([[2, 2], [3, 4], [7, 5]], [first, "n", first])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('a,b,notes\n1,2,"\n3,4,"\n5,6,\n', "line 2 .* unclosed quote"),
        ('a,b\n1,2\n3,"4\n', "line 3 .* unclosed quote"),
        ("a,b,label\n5,6,1\n7,1\n8,9,0\n", "Line 3 .* missing cell"),
        ("a,b,notes\n5,6,ok\n1,234,7,\n8,9,\n", "Line 3 .* stray delimiter"),
        ("n/a,n/a\n1,2\n", "Line 1 .* 'n/a'"),
        ("ann,Oslo,1.5\nbob,Rome,2\n", "Line 1 .* --header"),
    ],
)
def test_cells_never_slip_into_another_row_or_column(table, content, message):
    with warnings.catch_warnings(action="ignore"), pytest.raises(km.InvalidInput, match=message):
        table(content)


@pytest.mark.parametrize(
    "content",
    [
        "id,a,b\nsp|P1|X,1,2\nsp|P2|Y,3,4\n",
        "id;a;b\nLee, Bo;1;2\nKim, Jo;3;4\n",
        "id,a,b\n1;2,1,2\n3;4,3,4\n",
        "id,a,b\nx|1|2,1,2\ny|3|4,3,4\n",
        "a,b,label\n1,2,0|1\n3,4,1|1\n",
        "a,\tb\n1,\t2\n3,\t4\n",
        "a,b,label\n1,2,0\n3,4\n",
    ],
)
def test_punctuation_is_not_taken_for_the_delimiter(table, content):
    assert table(content)[0] == TWO


def test_a_footer_with_commas_does_not_outweigh_one_row(tmp_path):
    (tmp_path / "t.csv").write_text("a;b\n1,5;2,5\nPrinted May 3, 2024, page 1\n")
    assert open_inputs(tmp_path / "t.csv")[0].read().data.tolist() == [1.5, 2.5]


def test_a_sample_may_equal_a_numbered_header(tmp_path):
    rows = [[0, 1], [1, 0], [0, 1], [1, 1]]
    pd.DataFrame(rows).to_csv(tmp_path / "a.csv", index=False)
    with pytest.warns(RuntimeWarning, match="Line 2 .* equals the header"):
        samples = open_inputs(tmp_path / "a.csv", header=True)
    assert [sample.read().data.tolist() for sample in samples] == rows


def test_a_sample_called_max_is_kept_among_the_others(table):
    with pytest.warns(RuntimeWarning, match="'Max'.* read as a sample"):
        rows = table("name,a,b\nAnn,1,0\nBob,0,1\nMax,1,1\nZoe,1,1\n")[0]
    assert rows == [[1, 0], [0, 1], [1, 1], [1, 1]]
