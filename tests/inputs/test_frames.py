"""Compressed CSV, Parquet, Excel workbooks and a DataFrame."""

import pandas as pd
import pytest
import torch

import knowmat as km
from knowmat.inputs import open_inputs

pytest.importorskip("pyarrow")
pytest.importorskip("openpyxl")
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
ROWS = [[34, 1.234, 1], [51, 0.125, 0], [8, -1e-9, 0]]


@pytest.fixture
def frame():
    columns = {"âge": [34, 51, 8], "dose": [1.234, 0.125, -1e-9], "ill": [1, 0, 0]}
    return pd.DataFrame({"id": list("abc"), **columns, "label": [1, -1, 1]}, index=[7, 3, 5])


def saved(frame, path, **options):
    write = {".parquet": frame.to_parquet, ".xlsx": frame.to_excel}.get(path.suffix, frame.to_csv)
    write(path, **options)
    return path


def assert_clean(samples):
    assert [sample.read().data.tolist() for sample in samples] == ROWS
    assert [sample.label for sample in samples] == [1, -1, 1]
    assert samples[0].columns == samples[0].read().columns == ("âge", "dose", "ill")


@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize("suffix", ["csv", "csv.gz", "CSV.GZ", "csv.zip", "parquet", "xlsx"])
def test_every_format_reads_as_the_same_table(frame, tmp_path, suffix, index):
    samples = open_inputs(saved(frame, tmp_path / f"t.{suffix}", index=index))
    assert_clean(samples)
    assert [s.name for s in open_inputs(tmp_path)] == [f"t.{suffix}[{n}]" for n in range(3)]


def test_a_data_frame_goes_by_position_whatever_its_dtypes(frame, tmp_path):
    assert_clean(open_inputs(frame.astype({"âge": "Int64", "ill": bool, "label": "category"})))
    model = torch.nn.Linear(3, 2).double()
    M = km.compute(model, frame.rename(columns={"label": "fate"}), tmp_path, label="fate")["1"]
    torch.testing.assert_close(M.dense()[:, :-1], model.weight.detach() * torch.tensor(ROWS[1]))
    assert (M.provenance["label"], M.provenance["columns"]) == (-1, ["âge", "dose", "ill"])


def test_a_sheet_may_have_a_title_a_margin_a_total_and_other_sheets(frame, tmp_path):
    frame.loc[9] = ["Total", 93, 1.359, 1, None]
    with pd.ExcelWriter(tmp_path / "t.xlsx", engine="openpyxl") as book:
        frame.to_excel(book, sheet_name="Data", index=False, startrow=2, startcol=1)
        book.sheets["Data"].cell(1, 1, "Patients")
        frame.to_excel(book, sheet_name="Old")
    with pytest.warns(RuntimeWarning) as caught:
        assert_clean(open_inputs(tmp_path / "t.xlsx"))
    sheets, total = (str(warning.message) for warning in caught)
    assert "only 'Data' is read" in sheets and total.startswith("Line 7")


def test_a_missing_value_fails_its_row_alone(frame):
    frame.loc[3, "dose"] = None
    first, second, _ = open_inputs(frame)
    assert first.read().data.tolist() == ROWS[0]
    with pytest.raises(km.InvalidInput, match="Row 1 of the DataFrame, column 'dose'"):
        second.read()


@pytest.mark.parametrize("values", [list("xyz"), pd.date_range("2024", periods=3)])
def test_a_column_that_holds_no_numbers_is_named(frame, values):
    with pytest.raises(km.InvalidInput, match=r"Column 'seen' .* no numbers"):
        open_inputs(frame.assign(seen=values))


@pytest.mark.parametrize("suffix", ["csv.gz", "parquet", "xlsx"])
def test_a_cut_file_is_named(frame, tmp_path, suffix):
    path = saved(frame, tmp_path / f"cut.{suffix}")
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(km.InvalidInput, match=f"Cannot read .*cut.{suffix}"):
        open_inputs(path)


def test_the_limit_holds_for_what_a_file_unpacks_to(tmp_path, monkeypatch):
    monkeypatch.setattr("knowmat.inputs.decoding.MAX_FILE_BYTES", 1000)
    with pytest.raises(km.TooLarge, match="limit"):
        open_inputs(saved(pd.DataFrame({"a": [1] * 1000}), tmp_path / "t.csv.gz", index=False))
