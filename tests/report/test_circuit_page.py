# ruff: noqa: F811
import re
from itertools import combinations

import pytest
import torch
from torch import nn

import knowmat as km
from knowmat.report.circuit.graph import nodes_of
from knowmat.report.circuit.layout import layout_of
from tests.browser import browser, page  # noqa: F401
from tests.causal.toy import toy

MARKUP = '</script><img src=x onerror=alert(1)> $a$ "\\'


def circuit_of(model, **options):
    torch.manual_seed(0)
    clean = torch.randn(1, 4, 5).double()
    return km.circuit(model, [clean, clean * 1.01], clean.flip(2), 0, 1, progress=False, **options)


@pytest.fixture(scope="module")
def C():
    torch.manual_seed(0)
    found = circuit_of(toy())
    found.faithfulness()
    return found


def opened(page, C, tmp_path, size=None):
    C.save(tmp_path / "c.html", size)
    page.goto((tmp_path / "c.html").as_uri())


def test_the_slider_draws_each_size_with_its_measured_faithfulness(page, C, tmp_path):
    opened(page, C, tmp_path)
    page.locator("#size").focus()
    page.keyboard.press("Home")
    for size, kept in C.curve.kept.items():
        assert page.locator(".edge").count() == size
        said = re.search(r"The (\d+) largest .* keep (\S+)%", page.inner_text("#verdict"))
        assert (int(said[1]), int(said[2].replace("−", "-"))) == (size, round(100 * kept))
        page.keyboard.press("ArrowRight")
    heights = [
        page.get_by_role("button", name=name, exact=True).bounding_box()["y"]
        for name in C.nodes.index
    ]
    assert heights == sorted(heights, reverse=True) and len(set(heights)) == 6


def test_a_node_shows_its_senders_and_receivers_and_the_address_keeps_it(page, C, tmp_path):
    opened(page, C, tmp_path, 50)
    name = "blocks.0.mlp"
    page.locator(f'.node[aria-label="{name}"]').press("Enter")
    for end, other in ("receiver", "sender"), ("sender", "receiver"):
        expected = C.edges[C.edges[end] == name][:12]
        assert page.locator(f"#{other}s button").all_inner_texts() == expected[other].tolist()
        shown = [
            float(text.replace("−", "-"))
            for text in page.locator(f"#{other}s td:nth-child(3)").all_inner_texts()
        ]
        assert shown == pytest.approx(expected["effect"].tolist(), rel=0.06)
    touching = (C.largest(50)[["sender", "receiver"]] == name).any(axis=1).sum()
    assert page.locator(".edge:not(.faint)").count() == touching
    page.locator("#senders button", has_text="input").click()
    page.reload()
    assert page.get_attribute(".node.chosen", "aria-label") == "input"
    page.go_back()
    assert page.get_attribute(".node.chosen", "aria-label") == name
    page.keyboard.press("Escape")
    assert page.locator(".faint").count() == 0


def test_a_size_that_was_not_run_says_so_and_a_phone_needs_no_sideways_scroll(page, C, tmp_path):
    page.set_viewport_size({"width": 390, "height": 800})
    opened(page, C, tmp_path, 37)
    assert "No real run" in page.inner_text("#verdict")
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_names_stay_text(page, tmp_path):
    model = toy()
    model.blocks = nn.Sequential(*model.blocks[:1])
    model.blocks.add_module(MARKUP, toy().blocks[0])
    C = circuit_of(model)
    C.model = MARKUP
    opened(page, C, tmp_path, 1.0)
    page.select_option("#node", index=3)
    assert MARKUP in page.inner_text("h1") and page.locator("img").count() == 0
    assert f"blocks.{MARKUP}.mlp" in [
        node.get_attribute("aria-label") for node in page.locator(".node").all()
    ]
    C.save(tmp_path / "c.svg")
    C.save(tmp_path / "c.dot", 1.0)
    bare = re.sub(r'"(\\.|[^"\\])*"', "", (tmp_path / "c.dot").read_text("utf-8"))
    assert "script" not in bare and bare.count("->") == len(C.edges)


@pytest.mark.parametrize("size", [0, 1, 7, 40, 1.0])
def test_no_box_covers_another_and_each_edge_joins_its_two(C, size):
    edges = C.largest(size)
    layout = layout_of(nodes_of(C), edges)
    for (x, y, width), (other, level, own) in combinations(layout.boxes.values(), 2):
        assert y != level or abs(x - other) >= (width + own) / 2
    for edge, points in zip(edges.itertuples(), layout.paths, strict=True):
        for name, (x, y) in (edge.sender, points[0]), (edge.receiver, points[-1]):
            middle, level, width = layout.boxes[name]
            assert abs(x - middle) < width / 2 and abs(y - level) == 10


def test_a_figure_has_a_line_for_each_edge_and_refuses_too_many(C, monkeypatch):
    patches = C.plot(20).axes[0].patches
    assert sum(not patch.get_fill() for patch in patches) == 20
    monkeypatch.setattr("knowmat.report.circuit.figure.MOST_DRAWN", 30)
    with pytest.raises(km.TooLarge, match=r"\.dot"):
        C.plot(31)
