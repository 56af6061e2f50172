# ruff: noqa: F811
"""The page as people use it: by link, by touch and by key, on a phone, in the dark and on paper."""

import io
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from matplotlib.text import Text
from PIL import Image
from torch import nn

import knowmat as km
from knowmat.cli import main
from knowmat.explain import views
from tests.browser import browser, page  # noqa: F401
from tests.explain.test_images_and_texts import PICTURE, smolvlm
from tests.explain.test_sources import BYTES, PASSAGE
from tests.explain.tiny import bart, llama
from tests.report.test_viewer import MARKUP, Corners


def opened(page, found, tmp_path):
    found.save(tmp_path / "page.html")
    page.goto((tmp_path / "page.html").as_uri())


def picture():
    layers = (
        nn.Conv2d(3, 4, 3, padding=1),
        nn.ReLU(),
        nn.AvgPool2d(2),
        nn.Conv2d(4, 4, 1),
        nn.Flatten(),
    )
    model = nn.Sequential(*layers, nn.Linear(64, 3))
    return km.explain(model, torch.rand(1, 3, 8, 8), baseline=None)


def answered(answer="Under a mat. Yes.", passage=PASSAGE):
    options = {"tokenizer": BYTES, "chat": True, "context": passage, "answer": answer}
    return km.explain(llama(len(BYTES)), "Where?", **options)


def view(page):
    return [
        page.inner_text("#title"),
        page.inner_text("#heading"),
        page.input_value("#against"),
        page.input_value("#depth"),
    ]


def pixels(target):
    return np.asarray(Image.open(io.BytesIO(target.screenshot())).convert("RGB"), int)


def test_a_link_a_reload_and_back_keep_the_view(page, tmp_path):
    opened(page, picture(), tmp_path)
    first = view(page)
    page.locator("#classes label").nth(1).click()
    page.get_by_label("Compare with").select_option(index=3)
    second = view(page)
    page.keyboard.press("]")
    third, other = view(page), page.context.new_page()
    other.goto(page.url)
    page.reload()
    assert view(page) == view(other) == third != second
    page.go_back()
    assert view(page) == second
    page.go_back(), page.go_back()
    assert view(page) == first
    other.goto(page.url + "#sample=9&class=x&depth=99")
    assert view(other) == first


def test_keys_keep_the_choices_and_read_each_value(page, tmp_path):
    opened(page, picture(), tmp_path)
    page.get_by_label("Compare with").select_option(index=2)
    page.locator("#classes input").first.focus()
    page.keyboard.press("ArrowDown"), page.keyboard.press("Space")
    assert (
        page.locator("#classes input").nth(2).is_checked() and page.input_value("#against") == "1"
    )
    page.get_by_label("Depth", exact=True).select_option(label="input columns")
    page.locator(".frame").focus()
    page.keyboard.press("ArrowRight"), page.keyboard.press("ArrowDown")
    assert page.inner_text("#tip").startswith("y 1, x 1: ")
    page.keyboard.press("[")
    assert page.inner_text("#tip").startswith("y 1, x 1: ")


def test_the_tip_follows_a_key_and_stays_in_the_window(page, tmp_path):
    page.set_viewport_size({"width": 390, "height": 400})
    opened(page, picture(), tmp_path)
    box = page.locator(".frame").bounding_box()
    page.mouse.move(box["x"] + box["width"] - 2, 398)
    tip = page.locator("#tip").bounding_box()
    assert tip["x"] + tip["width"] <= 390 and tip["y"] + tip["height"] <= 400
    page.mouse.move(box["x"] + 5, box["y"] + 40)
    before = page.inner_text("#tip")
    page.keyboard.press("ArrowDown")
    assert page.inner_text("#tip") != before


def test_a_phone_shows_the_map_first_and_a_tap_reads_it(browser, tmp_path):
    with browser.new_context(
        offline=True, has_touch=True, viewport={"width": 390, "height": 750}
    ) as context:
        page = context.new_page()
        opened(page, picture(), tmp_path)
        box = page.locator(".frame").bounding_box()
        assert box["y"] + box["height"] <= 750
        page.locator(".frame").tap(position={"x": 5, "y": 5})
        assert page.inner_text("#tip").startswith("y 0, x 0: ") and page.is_visible("#tip")
        opened(page, answered(), tmp_path)
        page.locator("#answer span").nth(9).tap()
        assert page.inner_text("#title").startswith("“mat”")
        page.get_by_label("Depth", exact=True).select_option(index=2)
        assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_a_dark_theme_has_light_text_and_paper_has_the_colours(page, tmp_path):
    page.emulate_media(color_scheme="dark")
    opened(page, picture(), tmp_path)
    for part in "#title", "#inside svg", "#inside .bars":
        shot = pixels(page.locator(part).first).mean(2)
        assert np.median(shot) < 60 and shot.max() > 180
    page.emulate_media(media="print")
    assert np.median(pixels(page.locator("#title"))) == 255
    coloured = page.locator(".ramp, .track span")
    assert set(
        coloured.evaluate_all("all => all.map((own) => getComputedStyle(own).printColorAdjust)")
    ) == {"exact"}


def test_the_saved_image_of_a_map_is_what_the_screen_shows(page, tmp_path):
    opened(page, picture(), tmp_path)
    shown = Image.fromarray(pixels(page.locator(".frame canvas")).astype(np.uint8))
    saved = page.evaluate(
        "[...atob($('.frame canvas').toDataURL().split(',')[1])].map((c) => c.charCodeAt(0))"
    )
    saved = Image.open(io.BytesIO(bytes(saved))).convert("RGB").resize(shown.size)
    assert np.abs(np.asarray(saved, int) - np.asarray(shown, int)).mean() < 3
    assert len(np.unique(np.asarray(saved)[200])) > 8


@pytest.mark.parametrize(("flags", "seen"), [([], "011"), (["--classes", "1,0"], "100")])
def test_the_next_sample_opens_at_its_own_top_class_unless_some_are_named(
    flags, seen, page, tmp_path
):
    km.compute(
        Corners(), torch.ones(2, 3, 8, 8) * torch.tensor([1, -1]).view(2, 1, 1, 1), tmp_path / "run"
    )
    with pytest.raises(SystemExit):
        main(["show", str(tmp_path / "run"), "--html", str(tmp_path / "page.html"), *flags])
    page.goto((tmp_path / "page.html").as_uri())
    titles = [page.inner_text("#title")]
    for action in page.locator("#classes label").nth(1), page.get_by_label("Next sample"):
        action.click()
        titles.append(page.inner_text("#title"))
    assert "".join(title[len("class ")] for title in titles) == seen


def test_selected_words_light_up_the_passage(page, tmp_path):
    found = answered()
    opened(page, found, tmp_path)
    assert (page.inner_text("#answer"), page.inner_text(".passage")) == (found.answer, PASSAGE)
    assert page.inner_text("h1") == "Where?"

    def listed():
        return [text.split("% ") for text in page.locator("#sources li").all_inner_texts()]

    def expected(part):
        rows = found.sources(part).query("heat > 0").itertuples()
        return [[str(round(100 * row.heat)), row.text] for row in rows]

    assert listed() == expected(None)
    lit = pixels(page.locator(".passage"))
    page.locator("#answer span").nth(6).click()
    assert listed() == expected((6, 7)) and (pixels(page.locator(".passage")) != lit).any()
    start, end = (page.locator("#answer span").nth(n).bounding_box() for n in (2, 9))
    page.mouse.move(start["x"] + 1, start["y"] + 8), page.mouse.down()
    page.mouse.move(end["x"] + end["width"] - 1, end["y"] + 8), page.mouse.up()
    page.wait_for_selector("#title:has-text('Under a mat')")
    assert listed() == expected("Under a mat")
    page.go_back()
    assert page.inner_text("#title").startswith("“a”") and not page.evaluate("`${getSelection()}`")
    page.go_forward(), page.reload()
    assert "".join(page.locator("#answer .chosen").all_text_contents()) == "Under a mat"
    page.locator("#answer").press("ArrowRight")
    assert page.inner_text("#title").startswith("“.”")
    page.keyboard.press("Shift+ArrowRight"), page.keyboard.press("Shift+ArrowRight")
    assert listed() == expected(". Yes")
    page.keyboard.press("Shift+ArrowLeft")
    assert page.inner_text("#title").startswith("“.”")
    page.get_by_role("button", name="The whole answer").click()
    assert listed() == expected(None)


def test_an_answer_with_markup_stays_text(page, tmp_path):
    opened(page, answered(MARKUP, f"{MARKUP}. And {MARKUP}"), tmp_path)
    assert page.inner_text("#answer") == MARKUP and page.inner_text(".passage").count(MARKUP) == 2
    assert page.locator("img:visible").count() == 0


def test_prose_keeps_its_own_spaces_and_joiners(page, tmp_path):
    opened(page, answered("5\xa0km", "It is 5\xa0km.\r\nA soft\xadhyphen.\x1b"), tmp_path)
    assert page.text_content(".passage") == "It is 5\xa0km.\nA soft\xadhyphen.\\x1b"
    assert page.text_content("#answer") == "5\xa0km"


def test_two_texts_are_shown_together(page, tmp_path, hub):
    name = "hf:sentence-transformers/all-MiniLM-L6-v2"
    opened(page, km.explain(name, "a dog", context="the puppy"), tmp_path)
    first, second = page.locator("#drawing .tokens").all_inner_texts()
    assert "a dog" in first and "the puppy" in second and page.is_hidden("#against")


def test_an_answer_of_any_length_has_a_layout():
    """The solver can abort the whole process, so this runs in another."""
    code = """
from tests.report.test_viewer_use import answered
for length in 12, 13, 18, 19, 20, 23, 26, 30:
    answered("a" * length, "One. Two. Six. Ten. End.").plot().draw_without_rendering()
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[2])


def test_the_decoders_share_is_called_so_and_depths_have_plain_names(page, tmp_path):
    opened(page, km.explain(bart(len(BYTES)), "a cat", tokenizer=BYTES, answer="le chat"), tmp_path)
    page.get_by_label("Depth", exact=True).select_option(index=3)
    assert "comes from the decoder tokens" in page.inner_text("#heading")
    assert not any(
        name.startswith("(") or "(add)" in name
        for name in page.locator("#depth option").all_inner_texts()
    )
    assert "input columns" in page.inner_text("#grid .depths")


def test_a_page_for_2000_tokens_is_small(page, tmp_path, monkeypatch):
    model = llama(len(BYTES))
    model.model.layers.extend([model.model.layers[0]] * 2)
    model.config.num_hidden_layers, model.config.max_position_embeddings = 3, 4096
    monkeypatch.setattr(views, "_FOR_A_PAGE", 8000)
    monkeypatch.setattr("knowmat.report.viewer._MOST_NUMBERS", 30_000)
    found = km.explain(
        model, "The key is here. " * 118, tokenizer=BYTES, answer="One. Two. Three. " * 9
    )
    opened(page, found, tmp_path)
    assert (
        page.locator("#answer span").count() == 4 and page.locator("#depth option").count() == 3 + 3
    )
    assert (tmp_path / "page.html").stat().st_size < 400_000


def words_figure(words, x=None):
    model = nn.Sequential(nn.Flatten(), nn.Linear(len(words), 1, bias=False))
    nn.init.ones_(model[1].weight)
    x = torch.ones(len(words)) if x is None else x
    return km.explain(model, x.view(1, -1, 1), labels=words).plot()


def lefts(figure):
    return {text.get_text().strip(): text.get_position()[0] for text in figure.findobj(Text)}


def test_a_long_texts_picture_has_its_source():
    x = torch.ones(700) + 9 * (torch.arange(700) == 40)
    assert {"w39", "w40", "w699", "…"} <= lefts(
        words_figure([f" w{n}" for n in range(700)], x)
    ).keys()


def test_words_run_their_own_way():
    for words, order in [
        (["الطقس", " جميل", " New", " York"], ["New", "York", "جميل", "الطقس"]),
        (["He", " said", " الطقس", " جميل", " once"], ["He", "said", "جميل", "الطقس", "once"]),
    ]:
        assert sorted(sorted(order), key=lefts(words_figure(words)).get) == order


def test_letters_that_no_font_has_get_advice():
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        words_figure(["今天", "天气"]).savefig(io.BytesIO())
    assert ["Noto Sans CJK" in str(warning.message) for warning in seen] == [True]


@pytest.mark.parametrize("frame", [1, 6])
def test_a_clips_map_says_which_frame(frame, page, tmp_path):
    layers = nn.Conv3d(3, 4, 1, bias=False), nn.ReLU(), nn.AdaptiveAvgPool3d(1), nn.Flatten()
    x = torch.zeros(1, 3, 8, 16, 16)
    x[0, :, frame, 4:8, 8:12] = torch.randn(3, 4, 4)
    found = km.explain(nn.Sequential(*layers, nn.Linear(4, 2, bias=False)), x, target=0)
    values = np.abs(found.to_dict()["inputs"][0]["values"])
    down, across = np.unravel_index(values.argmax(), values.shape)
    assert (down // 17) * 3 + across // 17 == frame
    opened(page, found, tmp_path)
    box = page.locator(".frame").bounding_box()
    page.mouse.move(
        box["x"] + box["width"] * (across + 0.5) / 50, box["y"] + box["height"] * (down + 0.5) / 50
    )
    assert page.inner_text("#tip").startswith(f"frame {frame}, y {down % 17}, x {across % 17}")


def test_the_tokens_that_keep_an_images_place_stand_once(page, tmp_path):
    model, processor = smolvlm()
    opened(page, km.explain(model, "Say.", processor=processor, image=PICTURE), tmp_path)
    page.click("#next")
    for part in ".tokens", "#grid":
        assert page.inner_text(part).count("<image>") == page.inner_text(part).count("16×<") == 1
    page.locator(".tokens span", has_text="S").first.hover()
    assert page.inner_text("#tip").startswith("token 30 “S”")


def test_a_run_of_the_users_own_letters_stays_whole(page, tmp_path):
    text, other = (f"Pay 1000000000000 to {name}" for name in ("Ann", "Bob"))
    found = km.explain(llama(len(BYTES)), text, tokenizer=BYTES, baseline=other)
    opened(page, found, tmp_path)
    assert "1000000000000" in page.text_content(".tokens")
    assert "1000000000000" in "".join(own.get_text() for own in found.plot().findobj(Text))
