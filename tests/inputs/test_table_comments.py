"""No comment becomes a sample, and no sample is lost as a comment."""

import itertools
import warnings

import pandas as pd
import pytest

import knowmat as km
from knowmat.inputs import open_inputs
from knowmat.inputs.tables import check_columns

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
TWO = [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    "content",
    [
        "id,a,b\n# 1,1,2\n# 2,3,4\n",
        "id, a, b\n# 1, 1, 2\n# 2, 3, 4\n",
        "id;a;b\n# 1;1;2\n# 2;3;4\n",
        "id,a,b\n#12,1,2\n#13,3,4\n",
        "id,a,b\n#7,1,2\n#12, 3, 4\n",
        "name;a;b\nred;1;2\n#ff0000;3;4\n",
        "name a b\n#ff0000 1 2\n#f00 3 4\n",
        "name,a,b\n#love,1,2\n#cats,3,4\n",
        'name;a;b\nann;1;2\n"# 1 fan";3;4\n',
        "id,a,b\nx,1,2\ny,3,4\n# version, 2\n",
        ",a,b\n# x,1,2\n# y,3,4\n",
        "# by Ann, Bob, Cy\n# version, 2\nid,a,b\n# 1,1,2\n# a note, with, commas\n#\n# 2,3,4\n",
        "Rooms\n\n# of beds,b,label\n1,2,0\n3,4,1\n",
        "# Made by savetxt\n# a,b,label\n1,2,0\n3,4,1\n# the end\n",
        "# by Ann, Bob, Cy\n# a, b, label\n# kg, m, none\n1,2,0\n3,4,1\n",
        "#by Ann,Bob,Cy\na,b,label\n1,2,0\n3,4,1\n",
        "a,b\n#####\n1,2\n#note\n3,4\n\t# end, 1\n",
        "a b\n1 2\n\t# end here\n3 4\n",
        "# a b label\n1 2 0\n3 4 1\n",
        "# a note\n" * 120 + "a;b\n1;2\n3;4\n",
        "# a note\n" * 120 + "a b\n1 2\n3 4\n",
        'a,b,name\n1,2,"one\n# two, "\n3,4,three\n',
    ],
)
def test_a_hash_starts_an_id_a_header_or_a_comment(table, content):
    assert table(content)[0] == TWO


@pytest.mark.parametrize(
    "content",
    [
        "a,b\n1,2\n# 9,9\n3,4\n",
        "label,a,b\n0,1,2\n# 1,9,9\n1,3,4\n",
        "label,a,b\n0,1,2\n# 2,9,9\n1,3,4\n",
        "label,a,b\n0,1,2\n# end,9,9\n1,3,4\n",
        "label,a,b\ncat,1,2\n# dog,9,9\ndog,3,4\n",
        "id,a,b\n1,1,2\n# end,9,9\n2,3,4\n",
        "id,a,b\n#1,1,2\n# end,9,9\n#2,3,4\n",
        "id,a,b\n# 1,1,2\n# end, 9, 9\n# 2,3,4\n",
        "name,a,b\nann,1,2\n# end, 9, 9\nbob,3,4\n",
        "name,a,b\nann,1,2\n#end, 9, 9\nbob,3,4\n",
        "name,a,b\nann,1,2\n# weighed,9,kg\nbob,3,4\n",
    ],
)
def test_a_comment_that_is_like_a_row_is_said_to_be_left_out(table, content):
    with pytest.warns(RuntimeWarning, match="Line 3 .* left out as a comment"):
        assert table(content)[0] == TWO


@pytest.mark.parametrize(
    "content",
    [
        "name, a\nann, 1\n# end, 1\n",
        "name a\nann 1\n# end 1\n",
        "name;a;b\nann;1;2\n# 1 fan;3;4\n",
        "id,a,b\n1,1,2\n# 2,9,9\n3,3,4\n",
        "id,a\n# 1,1\n# end,1\n# 2,3\n",
        "label,a,b\ndog,3,4\n# of cats,1,2\n",
    ],
)
def test_a_line_that_could_be_either_is_refused(table, content):
    with pytest.raises(km.InvalidInput, match=r"Line 3 .* a comment or a sample.* quotes"):
        table(content)


def test_a_sample_far_below_casts_doubt_on_the_marked_rows_above(table, monkeypatch):
    monkeypatch.setattr("knowmat.inputs.tables.rows._SNIFFED_CELLS", 0)
    with pytest.raises(km.InvalidInput, match=r"Line 2 .*29 more.* a comment or a sample"):
        table("name,a\n" + "# old,1\n" * 30 + "new,2\n")


def test_a_quoted_label_may_start_with_a_hash(table):
    assert table('label,a,b\n"# of cats",1,2\ndog,3,4\n') == (TWO, ["# of cats", "dog"])


@pytest.mark.parametrize("ids", [("ann", "#love", "bob"), ("1", "#2", "3"), ("#1", "#end", "#2")])
def test_an_odd_id_with_no_space_after_its_hash_is_said_to_be_a_sample(table, ids):
    with pytest.warns(RuntimeWarning, match="Line 3 .* read as a sample"):
        assert table("id,a\n{},5\n{},2\n{},4\n".format(*ids))[0] == [[5], [2], [4]]


def test_a_sheet_has_no_quotes_so_its_marked_row_is_kept_with_a_warning(tmp_path):
    pytest.importorskip("openpyxl")
    frame = pd.DataFrame(TWO, columns=["a", "b"], index=["ann", "# 1 fan"])
    frame.to_excel(tmp_path / "t.xlsx")
    with pytest.warns(RuntimeWarning, match="Line 3 .* read as a sample"):
        assert [s.read().data.tolist() for s in open_inputs(tmp_path / "t.xlsx")] == TWO


@pytest.mark.parametrize("row", ["#N/A,4", "###,4", "#12"])
def test_a_bad_row_that_starts_with_a_hash_still_fails(table, row):
    with pytest.raises(km.InvalidInput, match=r"Line 3 .* not a finite number"):
        table(f"a,b\n1,2\n{row}\n")


def test_a_comment_is_no_header_even_where_the_user_says_there_is_one(table):
    assert table("# version,2\na,b\n1,2\n3,4\n", header=True)[0] == TWO


def test_a_header_of_numbers_may_be_written_as_a_comment(table):
    assert table("# 400, 500\n1,2\n3,4\n", header=True)[0] == TWO


COMMENTS = (
    *("# end, 1", "# end,1", "# end;1", "# end\t1", "# end 1", "# end, 1, 2", "# 1,5;2,5;3,5;4,5"),
    *("## end, 1", "  # end, 1", "# by Ann, Bob", '# she said, "go', "#"),
)
TABLES = (
    [["a"], ["1.5"], ["2.5"]],
    [["a", "b"], ["1.5", "7"], ["2.5", "3"]],
    [["1.5", "7"], ["2.5", "3"]],
    [["id", "a"], ["1", "1.5"], ["2", "2.5"]],
    [["name", "a"], ["ann", "1.5"], ["bob", "2.5"]],
    [["label", "a", "b"], ["cat", "1.5", "7"], ["dog", "2.5", "3"]],
    [["a", "label"], ["1.5", "0"], ["2.5", "1"]],
)


@pytest.mark.parametrize("delimiter", [",", ", ", ";", "\t", " "])
def test_a_comment_on_any_line_changes_nothing_or_is_refused(table, delimiter):
    for cells in TABLES:
        lines = [delimiter.join(row) for row in cells]
        expected = table("\n".join(lines))
        for comment, at in itertools.product(COMMENTS, range(len(lines) + 1)):
            content = "\n".join([*lines[:at], comment, *lines[at:]])
            try:
                with warnings.catch_warnings(action="ignore"):
                    assert table(content) == expected, content
            except km.InvalidInput as error:
                has_names = cells[0][0] in ("name", "label")
                assert has_names and "a comment or a sample" in str(error), content


def test_a_mark_that_several_names_have_is_part_of_them(tmp_path):
    (tmp_path / "a.csv").write_text("# rooms,# baths\n1,2\n3,4\n")
    rows = open_inputs(tmp_path / "a.csv")
    assert rows[0].columns == ("# rooms", "# baths")
    check_columns(rows, "a store", ("rooms", "# baths"))
