"""What is left out of a table or a workbook is said, and the user can choose."""

import json

import pandas as pd
import pytest

import knowmat as km
from knowmat.cli import main
from knowmat.inputs import open_inputs

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
GLASS = "index,density,y\n1.52,2.5,0.3\n1.47,2.2,0.8\n"


def test_features_named_index_and_y_are_said_and_can_be_chosen(table):
    with pytest.warns(RuntimeWarning) as caught:
        assert table(GLASS) == ([[2.5], [2.2]], [0.3, 0.8])
    index, y = (str(warning.message) for warning in caught)
    assert "'index'" in index and "--features" in index
    assert "'y'" in y and "--label none" in y
    for features in ("index,density,y", ["Index", 2, "3"], "1-3"):
        assert table(GLASS, features=features)[0] == [[1.52, 2.5, 0.3], [1.47, 2.2, 0.8]]
    assert table(GLASS, features="density, index") == ([[2.5, 1.52], [2.2, 1.47]], [0.3, 0.8])
    assert table(GLASS, ignore="index", label="y") == ([[2.5], [2.2]], [0.3, 0.8])


@pytest.mark.parametrize("name", ["id", ""])
def test_fractions_in_the_place_of_an_id_are_said(table, name):
    with pytest.warns(RuntimeWarning, match="does not get column"):
        table(f"{name},a\n0.5,1\n0.7,2\n")


@pytest.mark.parametrize("name", ["Remarks", "lab notes", "Bemerkung"])
@pytest.mark.parametrize("cells", [("checked", ""), ("", ""), ("2024", '"late, again"')])
def test_remarks_are_left_out_and_said(table, name, cells):
    content = f"a,{name},b\n1,{cells[0]},2\n3,{cells[1]},4\n"
    with pytest.warns(RuntimeWarning, match=f"does not get column '{name}'"):
        assert table(content)[0] == [[1, 2], [3, 4]]
    assert table(content, ignore=name)[0] == [[1, 2], [3, 4]]


def test_other_text_is_refused_until_it_is_left_out(table):
    content = 'comments,"city, land",ill\n7,Oslo,True\n2,Rome,FALSE\n'
    with pytest.raises(km.InvalidInput, match="--ignore 'city, land'"):
        table(content)
    assert table(content, ignore="city, land")[0] == [[7, 1], [2, 0]]
    frame = pd.DataFrame({"a": [1], "city": ["Oslo"], "index": [2]})
    assert open_inputs(frame, features=["index", "a"])[0].read().data.tolist() == [2, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"features": "density,mass"}, "no column 'mass'.* index, density, y"),
        ({"ignore": "2-9"}, "no column '2-9'"),
        ({"ignore": "1-3"}, "no features"),
        ({"features": "y", "label": "y"}, "both name"),
    ],
)
def test_a_choice_that_does_not_fit_is_refused(table, options, message):
    with pytest.raises(km.InvalidInput, match=message):
        table(GLASS, **options)


def test_none_among_classes_is_a_class(table):
    assert table("a,class\n1,None\n2,Mild\n3,NA\n")[1] == ["None", "Mild", None]


@pytest.fixture
def book(tmp_path):
    pytest.importorskip("openpyxl")
    with pd.ExcelWriter(tmp_path / "b.xlsx", engine="openpyxl") as book:
        for title, values in {"About": ["notes"], "Old": [0], "Train": [1], "Test": [2]}.items():
            pd.DataFrame({"a": values, "b": values}).to_excel(book, sheet_name=title, index=False)
        book.sheets["Old"].sheet_state = "hidden"
    return tmp_path / "b.xlsx"


def test_the_first_visible_sheet_of_numbers_is_read_unless_another_is_chosen(book):
    def read(**options):
        return {s.name: s.read().data.tolist() for s in open_inputs(book, **options)}

    with pytest.warns(RuntimeWarning, match="only 'Train' is read.* 'Test', with --sheet"):
        assert read() == {"b.xlsx[0]": [1, 1]}
    assert read(sheet="Train") == {"b.xlsx[0]": [1, 1]}
    assert read(sheet="test") == read(sheet=4) == {"b.xlsx/Test[0]": [2, 2]}
    with pytest.raises(km.InvalidInput, match=r"no sheet 'Val'.* 'Train', 'Test'"):
        read(sheet="Val")


def test_a_hidden_first_sheet_keeps_the_names_that_stores_have_for_it(tmp_path):
    pytest.importorskip("openpyxl")
    with pd.ExcelWriter(tmp_path / "b.xlsx", engine="openpyxl") as book:
        for title, value in {"Old": 5, "New": 7}.items():
            pd.DataFrame({"a": [value]}).to_excel(book, sheet_name=title, index=False)
        book.sheets["Old"].sheet_state = "hidden"
    [sample] = open_inputs(tmp_path / "b.xlsx", sheet="Old")
    assert (sample.name, sample.read().data.tolist()) == ("b.xlsx[0]", [5])


@pytest.mark.parametrize("flags", ["--features b", "--ignore a"])
def test_the_command_takes_the_choices(book, flags, capsys, monkeypatch):
    monkeypatch.chdir(book.parent)
    book.with_name("net.py").write_text("import torch\nnet = torch.nn.Linear(1, 2)")
    with pytest.raises(SystemExit) as stop:
        main(f"compute net.py:net b.xlsx --sheet Test {flags} -o out --json".split())
    assert stop.value.code == 0 and json.loads(capsys.readouterr().out)
    assert km.open_store("out")["b.xlsx/Test[0]"].provenance["columns"] == ["b"]
