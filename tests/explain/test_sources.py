import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import knowmat as km
from knowmat.cli import main
from knowmat.explain import views
from knowmat.explain.prompt import pieces_of, prompt_among
from knowmat.quiver import Quiver
from tests.explain.tiny import bart, byte_level, letters, llama

BYTES = byte_level()
BYTES.chat_template = "{% for m in messages %}Be brief. User: {{ m.content }}\n{% endfor %}Bot: "
PASSAGE = "Dr. Ash is in Oslo. The key is under a mat!\n\nIt rains at 3.5 km."
QUESTION, ANSWER = "Where?", "A mat. Yes."


def explained(model, answer=ANSWER, **options):
    options = {"chat": True, "context": PASSAGE} | options
    return km.explain(model, QUESTION, tokenizer=BYTES, answer=answer, **options)


@pytest.fixture
def model():
    return llama(len(BYTES)).double()


@pytest.fixture
def as_if_long(monkeypatch):
    return lambda: monkeypatch.setattr(views, "_AT_ONCE", 0)


def logits_of_answer(model, prompt, answer):
    ids, own = BYTES.encode(prompt), BYTES.encode(answer)
    logits = model(torch.tensor([ids + own])).logits[0, len(ids) - 1 : -1].detach()
    return (logits - logits.mean(1, keepdim=True))[range(len(own)), own]


def test_the_rows_are_the_given_answers_tokens(model):
    found = explained(model)
    prompt = f"Be brief. User: {PASSAGE}\n\n{QUESTION}\nBot: "
    assert (found.answer, found.prompt) == (ANSWER, PASSAGE)
    assert_close(found.matrix.logits, logits_of_answer(model, prompt, ANSWER))
    plain = explained(model, chat=False, context=None)
    assert_close(plain.matrix.logits, logits_of_answer(model, QUESTION, f" {ANSWER}"))


@pytest.mark.parametrize("build", [llama, bart])
def test_a_given_answer_gives_what_writing_it_does(build):
    tokenizer = letters(byte_fallback=False)
    model = build(len(tokenizer), suppress_tokens=[0, 1, 2, 3, 40, 41])
    options = {"tokenizer": tokenizer}
    prompt = "a cat. a dog "
    written = km.explain(model, prompt, generate=4, **options)
    given = km.explain(model, prompt, answer=written.answer, **options)
    assert given.answer.strip() == written.answer.strip()
    if build is llama:
        assert_close(given.matrix.dense(), written.matrix.dense())
    assert given.sources(by="word")["text"].sort_values().tolist() == ["a", "a", "cat.", "dog"]


def test_heat_is_the_mean_contribution_over_depths_with_earlier_words_sent_back(model):
    found = explained(model)
    cuts = found.matrix.inside.maps(torch.arange(len(ANSWER)))[0]
    cells = torch.stack([cuts.enlarged(cut, cut.cells) for cut in cuts.maps], 1).numpy()
    first, start = len("Be brief. User: "), cells.shape[2] - len(ANSWER) + 1
    own = cells[:, :, first : first + len(PASSAGE)]

    def shares(weights):
        heat = np.tensordot(weights, own.mean(1), 1)
        return heat / heat.clip(0).sum()

    def assert_heat(table, heat):
        expected = [heat[row.start : row.end].sum() for row in table.itertuples()]
        assert table["heat"].tolist() == pytest.approx(expected) == sorted(expected, reverse=True)

    assert_heat(found.sources(), shares(np.ones(len(ANSWER))))
    part = np.arange(len(ANSWER)) >= ANSWER.index("Yes")
    earlier = np.append(cells[part, 0, start:].sum(0), 0).clip(0) * ~part
    back = earlier.sum() / (earlier.sum() + own[part, 0].sum(0).clip(0).sum())
    assert 0 < back < 1
    assert_heat(
        found.sources("Yes.", by="word"), (1 - back) * shares(1.0 * part) + back * shares(earlier)
    )


def test_a_long_answer_takes_one_pull_and_gives_the_same(model, as_if_long, monkeypatch):
    short, pulled, real = explained(model), [], Quiver.pull_steps
    as_if_long()
    monkeypatch.setattr(
        Quiver, "pull_steps", lambda q, g, in_place: pulled.append(len(g)) or real(q, g, in_place)
    )
    found = explained(model)
    str(found), found.plot(), found.to_dict(), found.sources(by="word")
    assert pulled == [1]
    for part in None, "mat", (7, 11):
        assert found.sources(part)["heat"].tolist() == pytest.approx(
            short.sources(part)["heat"].tolist()
        )
    assert set(pulled) == {1} and len(pulled) <= 5
    assert_close(found.heatmap(), short.heatmap())
    with torch.no_grad():
        model.lm_head.weight += 1
    with pytest.raises(km.InvalidInput, match="changed"):
        found.sources("mat")


def test_an_answer_may_have_1024_tokens_and_no_more(model):
    assert len(explained(model, "a" * 1024).matrix.classes) == 1024
    with pytest.raises(km.TooLarge, match="more than 1,024 tokens"):
        explained(model, "a" * 1025)
    model.config.max_position_embeddings = 120
    with pytest.raises(km.TooLarge, match="has room for"):
        explained(model, "a" * 50)


def test_pieces(model):
    found = explained(model)

    def texts(by):
        table = found.sources(by=by).sort_values("start")
        assert [PASSAGE[row.start : row.end] for row in table.itertuples()] == table[
            "text"
        ].tolist()
        return table["text"].tolist()

    assert texts("sentence") == [
        "Dr. Ash is in Oslo.",
        "The key is under a mat!",
        "It rains at 3.5 km.",
    ]
    assert texts("paragraph") == PASSAGE.split("\n\n") and texts("word") == PASSAGE.split()
    assert texts(["is", "is", (0, 3), "mat! It"]) == ["Dr.", "is", "is", "mat!\n\nIt"]
    wrapped = "This line of a text is wrapped, in the way of\nMail.\n- A list\n- Of two"
    assert len(pieces_of(wrapped, "sentence")) == 3
    assert len(pieces_of("name: Tom\ncity: Lima\nage: 3", "sentence")) == 3
    assert len(pieces_of("a long line of some log, without any stop\n" * 3, "sentence")) == 3
    assert pieces_of("In 1915 he was 15", ["15"]) == [(15, 17)]
    assert len(pieces_of("今天很好。明天下雨。", "sentence")) == 2


def test_a_passage_that_the_question_repeats_is_removed_from_the_passage(model):
    found = km.explain(
        model, "Is it so? Tom is in. Say", context="Tom is in.", tokenizer=BYTES, answer="No"
    )
    whole, rest = (
        logits_of_answer(model, f"{start} is in.\n\nIs it so? Tom is in. Say", " No").sum()
        for start in ("Tom", "")
    )
    assert found.check().set_index("part")["real"]["Tom"] == pytest.approx(float(whole - rest))


@pytest.mark.parametrize("texts", [("ab", "ab cd"), ("ab cd", "ab"), ("ab", "ab")])
def test_each_text_of_a_pair_has_its_own_tokens(texts):
    prompt = prompt_among(BYTES, BYTES.encode("|".join(texts)), *texts)
    first = len(texts[0])
    assert prompt.offsets[:, 0].tolist() == [*range(first), -1, *range(first + 2, len(prompt.text))]


def test_a_prompt_of_one_word_is_not_removed(model):
    checked = km.explain(model, "Hello", tokenizer=BYTES, answer="there").check()
    assert set(checked["kind"]) == {"head"}


def test_a_baseline_with_the_same_passage_gives_it_no_verdict(model):
    found = explained(model, baseline="Whence")
    with pytest.raises(km.InvalidInput, match="leaves the prompt as it is"):
        found.sources()
    assert set(found.check()["kind"]) == {"head"}


@given(
    st.text("ab .!?\n\r\t今é😀", max_size=40), st.sampled_from(["word", "sentence", "paragraph"])
)
def test_pieces_hold_each_letter_once_and_each_token_is_in_one(text, by):
    spans = pieces_of(text, by)
    assert "".join("".join(text[a:b].split()) for a, b in spans) == "".join(text.split())
    prompt = prompt_among(BYTES, BYTES.encode(f"User: {text}|Bot:"), text)
    counts = sum((prompt.tokens_in(span) for span in spans), np.zeros(len(prompt.offsets)))
    assert [n for n, (a, b) in zip(counts, prompt.offsets, strict=True) if text[a:b].strip()] == [
        1
    ] * len(BYTES.encode("".join(text.split())))


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda m: explained(m).sources("a dog"), "not in the answer"),
        (lambda m: explained(m).sources((3, 99)), "within its 11 characters"),
        (lambda m: explained(m).sources(by="line"), "'word', 'sentence'"),
        (lambda m: explained(m).sources(by=["Lima"]), "not in the prompt"),
        (lambda m: explained(m, None).sources("mat"), "answer= or generate="),
        (lambda m: explained(m, " "), "not blank"),
        (lambda m: explained(m, generate=3), "either generated or given"),
        (
            lambda m: km.explain(torch.nn.Linear(2, 2), torch.ones(1, 2)).sources(),
            "pieces of a prompt",
        ),
    ],
)
def test_bad_arguments(ask, message, model):
    with pytest.raises(km.InvalidInput, match=message):
        ask(model)


def test_the_command_reads_whole_files_and_prints_the_sources(model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model.float().save_pretrained("model"), BYTES.save_pretrained("model")
    for name, text in ("p.md", PASSAGE), ("q.txt", "Say:\nwhere?"), ("a.txt", ANSWER):
        (tmp_path / name).write_bytes((text + "\n").replace("\n", "\r\n").encode("utf-8-sig"))
    command = [
        "explain",
        "hf:model",
        "q.txt",
        "--chat",
        "--context",
        "p.md",
        "--answer",
        "a.txt",
        "--check",
    ]
    expected = km.explain(
        model, "Say:\nwhere?", tokenizer=BYTES, chat=True, context=PASSAGE, answer=ANSWER
    )
    with pytest.raises(SystemExit, match="0"):
        main([*command, "--json"])
    printed = json.loads(capsys.readouterr().out)
    assert [row["heat"] for row in printed["sources"]] == pytest.approx(
        expected.sources()["heat"].tolist(), abs=1e-4
    )
    assert [row["part"] for row in printed["check"]] == expected.check()["part"].tolist()
    with pytest.raises(SystemExit, match="0"):
        main([*command, "--of", "mat", "--by", "word"])
    out = capsys.readouterr().out
    assert (
        "The key is under a mat!" in out and "sources of “mat”" in out and "really removed" in out
    )


def test_a_real_model_finds_the_sentence(hub):
    passage = (
        "The shop opens at nine. The spare key is under the blue pot. Parking is behind the bank."
    )
    options = {"chat": True, "context": passage, "answer": "It is under the blue pot."}
    found = km.explain(
        "hf:HuggingFaceTB/SmolLM2-135M-Instruct", "Where is the spare key?", **options
    )
    checked = found.check(1)
    assert checked["part"][0] == "The spare key is under the blue pot." and checked["real"][0] > 3
