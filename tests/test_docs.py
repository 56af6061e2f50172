"""Runs the examples: each page's Python blocks and `knowmat` lines, in order, in a new folder."""

import inspect
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from matplotlib import cbook
from PIL import Image

import knowmat as km
from knowmat.cli import main
from knowmat.trace.custom import custom_rules

ROOT = Path(__file__).parents[1]
MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *MANUAL]
MODEL = """
import torch
from torch import nn


def build():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return nn.Sequential(
            nn.Conv2d(3, 6, 3, 2, 1), nn.BatchNorm2d(6), nn.ReLU(), nn.MaxPool2d(2),
            nn.Conv2d(6, 8, 3, 2, 1), nn.ReLU(), nn.Flatten(), nn.Linear(128, 10),
        ).eval()
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """What the pages assume: photo.jpg, photos/ and mymodel.py."""
    with cbook.get_sample_data("grace_hopper.jpg") as file:
        photo = Image.open(file).convert("RGB")
    photo.save(tmp_path / "photo.jpg")
    (tmp_path / "photos").mkdir()
    for number in range(8):
        photo.rotate(45 * number).reduce(2).save(tmp_path / "photos" / f"{number}.jpg")
    (tmp_path / "mymodel.py").write_text(MODEL)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("mymodel", None)
    custom_rules.clear()


def examples(page):
    return re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


@pytest.mark.parametrize("page", [p for p in PAGES if examples(p)], ids=lambda page: page.name)
def test_the_examples_run(page, folder, request):
    if any(re.search(r'pretrained|[ "](timm|hf):', code) for _, code in examples(page)):
        request.getfixturevalue("hub")
    namespace = {"__name__": "__main__"}
    for language, code in examples(page):
        if language == "python":
            exec(compile(code, page.name, "exec"), namespace)
            continue
        for line in code.replace("\\\n", "").splitlines():
            if line.startswith("knowmat "):
                with pytest.raises(SystemExit) as stopped:
                    main(shlex.split(line, comments=True)[1:])
                assert not stopped.value.code, line


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_the_scripts_run(script, folder, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [script.name])
    runpy.run_path(str(script), run_name="__main__")
    assert capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [
                re.sub(r"[^\w\- ]", "", h).lower().replace(" ", "-") for h in headings
            ]


def test_the_readme_installs_what_each_command_needs_before_it():
    blocks = "".join(PAGES[0].read_text("utf-8").split("```")[1::2])
    installed, needs = "", {" hf:": "hf", " study ": "studies", "--workers": "cluster"}
    commands = re.findall(r"^(?:pip install|knowmat) [^#\n]*", blocks, re.M)
    assert commands[0].startswith("pip install")
    for command in commands:
        installed += command if command.startswith("pip") else ""
        assert all(extra in installed for sign, extra in needs.items() if sign in command), command


def test_every_page_and_public_name_is_listed():
    readme, reference = (p.read_text("utf-8") for p in (PAGES[0], ROOT / "docs" / "reference.md"))
    assert [page.name for page in MANUAL if f"docs/{page.name}" not in readme] == []
    assert [n for n in km.__all__ if not re.search(rf"`(km\.)?{n}`", reference)] == []
    assert all(getattr(km, name) for name in km.__all__)


def public_names(module):
    for name in module.__all__:
        value = getattr(module, name)
        yield f"{module.__name__}.{name}"
        if inspect.ismodule(value):
            yield from public_names(value)


def test_the_site_has_every_public_name(tmp_path):
    build = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True)
    pages = "".join(page.read_text("utf-8") for page in tmp_path.glob("api/*.html"))
    headings = re.findall(r'<h\d id="([^"]+)"', pages)
    assert [name for name in public_names(km) if name not in headings] == []
    assert "knowmat.KnowledgeMatrix.dense" in headings
    assert any(name.endswith(".Displacement.coherence") for name in headings)


@pytest.mark.parametrize("page", ["CONTRIBUTING.md", "docs/architecture.md"])
def test_the_paths_that_contributors_are_sent_to_exist(page):
    text = (ROOT / page).read_text("utf-8")
    paths = re.findall(r"`([\w./-]+(?:/|\.py|\.toml|\.yml|\.txt))`", text)
    bases = ROOT, ROOT / "src" / "knowmat"
    assert paths
    assert [path for path in paths if not any((base / path).exists() for base in bases)] == []
