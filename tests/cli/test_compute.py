import json
import os
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
from PIL import Image

import knowmat as km
from knowmat.cli import main
from knowmat.models import as_model
from knowmat.runs import compute
from tests.stores import model_and_images, snapshot
from tests.support import autograd_matrix, relative


@pytest.fixture
def knowmat(capsys, tmp_path, monkeypatch):
    """Runs the command line in a folder with net.py and x.npy: (exit code, stdout, stderr)."""
    model_and_images(tmp_path, 3)
    monkeypatch.chdir(tmp_path)

    def run(line, *more):
        with pytest.raises(SystemExit) as stop:
            main([*line.split(), *more])
        return stop.value.code, *capsys.readouterr()

    return run


def test_compute_writes_what_open_store_reads(knowmat):
    code, out, err = knowmat(
        "compute net.py:build x.npy -o out --classes 4,1 --mean 0.5 --std 0.25"
    )
    assert code == 0
    assert "3 matrices of 2 × 193: about" in err
    assert "3 computed; 3 in out." in out
    x = (torch.from_numpy(np.load("x.npy"))[2:].permute(0, 3, 1, 2) / 255 - 0.5) / 0.25
    expected = autograd_matrix(as_model("net.py:build").module, x, [4, 1])
    M = km.open_store("out")["x.npy[2]"]
    assert relative(M.dense(), expected) < 1e-5
    assert M.provenance["preprocessing"]["std"] == [0.25]


def test_a_run_resumes_from_another_folder_but_not_with_other_weights(
    knowmat, tmp_path, monkeypatch
):
    knowmat("compute net.py:build x.npy -o out")
    before = snapshot(tmp_path / "out")
    state = as_model("net.py:build").module.state_dict()
    torch.save({name: tensor + 1e-6 for name, tensor in state.items()}, "w.pt")
    code, _, err = knowmat("compute net.py:build x.npy -o out --weights w.pt")
    assert code == 1
    assert "another run: weights" in err
    monkeypatch.chdir("out")
    code, out, err = knowmat("compute ../net.py:build ../x.npy -o .")
    assert (code, "0 computed" in out, "3 of 3 inputs are already done" in err) == (0, True, True)
    assert snapshot(tmp_path / "out") == before


def test_json_reports_results_skips_and_failures(knowmat, tmp_path):
    (folder := tmp_path / "photos").mkdir()
    Image.new("RGB", (8, 8), "teal").save(folder / "good.png")
    (folder / "[red]\x1b[2J.png").write_bytes((folder / "good.png").read_bytes()[:45])
    (folder / ".DS_Store").touch()
    code, out, err = knowmat("compute net.py:build photos -o out --json")
    record = json.loads(out)
    assert (code, record["computed"], len(record["skipped"])) == (1, 1, 1)
    assert list(record["failures"]) == ["[red]\x1b[2J.png"]
    assert record["matrices"][0]["name"] == "good.png"
    assert "Passed over 1 file" in err
    assert r"[red]\x1b[2J.png" in err
    assert "\x1b" not in err


def test_a_text_prints_its_tokens_with_their_contributions(knowmat, tmp_path):
    transformers = pytest.importorskip("transformers")
    tokenizers = pytest.importorskip("tokenizers")
    words = ["?", "the", "cat", "sat", "on", "a", "mat", "and", "slept"]
    vocabulary = tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "?")
    tokenizer = tokenizers.Tokenizer(vocabulary)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained("lm")
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(vocab_size=len(words), initializer_range=0.5, **sizes)
    (lm := transformers.GPT2LMHeadModel(config).eval()).save_pretrained("lm")

    code, out, _ = knowmat("compute hf:lm --json --text", "the cat sat")
    [record] = json.loads(out)["matrices"]
    top = lm(torch.tensor([[1, 2, 3]])).logits[0, -1].topk(5)
    assert (code, [token.strip() for token in record["tokens"]]) == (0, ["the", "cat", "sat"])
    assert [row["class"] for row in record["classes"]] == top.indices.tolist()
    sums = [sum(row["contributions"]) + row["bias"] for row in record["classes"]]
    assert sums == pytest.approx(top.values.tolist(), abs=1e-4)
    code, out, _ = knowmat("compute hf:lm --group token --text", "the cat sat")
    assert (code, 'cat"' in out) == (0, True)
    assert {path.name for path in tmp_path.iterdir()} <= {"lm", "net.py", "x.npy", "__pycache__"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("net.py:build x.npy", "-o DIR"),
        ("net.py:build -o out", "no inputs"),
        ("net.py:build absent.jpg -o out", "absent.jpg"),
        ("net.py:build x.npy -o out --classes cat", "281,285"),
        ("net.py:build x.npy -o out --classes 6", "no output 6"),
        ("net.py:build x.npy -o out --shard 2/2", "0/4"),
        ("net.py:build x.npy -o out --group token --rule cord", "chord"),
        ("net.py:build x.npy -o x.npy", "Name a folder"),
        ("net.py:build x.npy -o out --patch 4", "--group patch"),
        ("net.py:build x.npy -o out --mean 0.5 0.4 0.3", "no spaces"),
        ("net.py:build x.npy -o out --device gpu", "'cuda'"),
        ("x.npy net.py:build -o out", "model goes before"),
        ("net.py:build --text hello", "not a text model"),
    ],
)
def test_errors_are_one_message(knowmat, tmp_path, line, message):
    code, out, err = knowmat(f"compute {line}")
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert err.startswith("Error: ")
    assert message in err
    assert not (tmp_path / "out").exists()


def test_a_model_file_says_which_defaults_it_runs_with(knowmat):
    err = knowmat("compute net.py:build x.npy -o a")[2]
    assert all(f"No {flag}" in err for flag in ("--weights", "--size", "--mean"))
    torch.save(as_model("net.py:build").module.state_dict(), "w.pt")
    assert (
        "No " not in knowmat("compute net.py:build x.npy -o b --weights w.pt --size 8 --std 2")[2]
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [("", "the columns age, outcome. Keep one back"), ("--mean 0.5", "None of the 30 inputs")],
)
def test_a_table_that_does_not_fit_gets_one_message(knowmat, tmp_path, flags, message):
    (tmp_path / "t.csv").write_text("age,outcome\n" + "1,0\n" * 30)
    code, _, err = knowmat(f"compute net.py:build t.csv -o out {flags}")
    assert (code, err.count("\n")) == (1, 1)
    assert message in err


def test_warnings_show_once_and_a_bug_shows_no_traceback(knowmat, monkeypatch):
    def broken(*arguments, **options):
        for _ in range(2):
            warnings.simplefilter("always")
            warnings.warn("steep layer", stacklevel=1)
        raise ZeroDivisionError("oops")

    monkeypatch.setattr(compute, "fill_store", broken)
    code, _, err = knowmat("compute net.py:build x.npy -o out")
    assert code == 1
    assert err.splitlines()[:2] == ["Warning: steep layer", "Error: ZeroDivisionError: oops"]
    monkeypatch.setenv("KNOWMAT_TRACEBACK", "1")
    with pytest.raises(ZeroDivisionError):
        knowmat("compute net.py:build x.npy -o out")


def test_version_and_usage(knowmat):
    assert knowmat("--version") == (0, f"knowmat {km.__version__}\n", "")
    assert knowmat("compute --no-such-flag")[0] == 2


def test_help_imports_no_heavy_package():
    command = [sys.executable, "-X", "importtime", "-m", "knowmat", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split()[-1] for line in done.stderr.splitlines()}
    assert "compute" in done.stdout
    assert "typer" in imported
    assert not imported & {"torch", "numpy", "matplotlib"}


@pytest.fixture
def table(tmp_path):
    """A model for two features, and a table that needs all three flags."""
    (tmp_path / "linear.py").write_text("import torch\nbuild = torch.nn.Linear(2, 2)")
    (tmp_path / "t.csv").write_bytes("400,410,цель\n.1,.2,-1\n.4,.3,1\n.9,.1,.5\n".encode("cp1251"))
    return "linear.py:build t.csv --header --label цель --encoding cp1251"


def test_flags_settle_a_table_and_choose_and_name_its_results(knowmat, table, tmp_path):
    (tmp_path / "names.txt").write_text("no\nyes\n")
    code, out, _ = knowmat(f"compute {table} -o out -n 2 --names names.txt --clear-failures --json")
    found = json.loads(out)["matrices"]
    assert (code, [M["label"] for M in found], found[0]["columns"]) == (0, [-1, 1], ["400", "410"])
    assert {entry["name"] for entry in found[0]["classes"]} == {"no", "yes"}


def test_other_commands_take_the_same_flags(knowmat, table):
    code, out, err = knowmat(f"compare linear.py:build {table} --json")
    assert code == 0, err
    assert json.loads(out)


def test_commands_print_behind_a_pipe_that_lacks_their_characters(knowmat, tmp_path):
    (tmp_path / "x.npy").rename(tmp_path / "Ψ猫.npy")
    command = [sys.executable, "-m", "knowmat", "compute", "net.py:build", "Ψ猫.npy", "-o", "out"]
    done = subprocess.run(
        command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "cp1252"}
    )
    assert done.returncode == 0, done.stderr
    assert r"\u03a8\u732b.npy[0]" in done.stdout.decode("cp1252")


def test_a_baseline_is_a_file_a_number_blur_or_none(knowmat):
    command = "compute net.py:build x.npy -n 1 --classes 4 --mean 0.5 --std 0.25 --baseline"
    code, _, err = knowmat(f"{command} x.npy -o out")
    assert (code, "from a background of 3" in err) == (0, True)
    x = (torch.from_numpy(np.load("x.npy")).permute(0, 3, 1, 2) / 255 - 0.5) / 0.25
    M = km.open_store("out")["x.npy[0]"]
    torch.testing.assert_close(M.bias[0], as_model("net.py:build").module(x)[:, 4].mean())
    assert M.provenance["baseline"] == "the 3 inputs in x.npy"
    for given, now in (("-1.5", "-1.5"), ("Blur", '"blur"'), ("none", "null")):
        code, _, err = knowmat(f"{command} {given} -o out")
        assert (code, f", now {now}" in " ".join(err.split())) == (1, True)
