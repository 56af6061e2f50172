"""`knowmat explain`: from a model's name and one input to a picture of why."""

import os
import re
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from knowmat.cli import options
from knowmat.core.errors import InvalidInput
from knowmat.core.progress import say


@options.reads_inputs
def explain(
    model: options.ModelName,
    input: Annotated[
        str | None,
        Argument(
            metavar="INPUT",
            help="An image, a sound, an array, a table or a .txt file; or the text itself.",
            show_default=False,
        ),
    ] = None,
    target: Annotated[
        str | None,
        Option(
            metavar="CLASS", help="A name or a token, or an index as #281. Default: the top class."
        ),
    ] = None,
    against: Annotated[
        str | None,
        Option(
            metavar="CLASS",
            help="Explain why the target, and not this class. Given as --target is.",
        ),
    ] = None,
    out: Annotated[
        Path,
        Option("--out", "-o", metavar="FILE", help="A .png, .svg or .pdf, or an .html to explore."),
    ] = Path("knowmat-explain.png"),
    text: Annotated[
        str | None, Option("--text", metavar="TEXT", help="A text, in place of INPUT.")
    ] = None,
    at: Annotated[
        str | None,
        Option(metavar="N|TOKEN", help="The position to explain, in the text or in the answer."),
    ] = None,
    context: Annotated[
        str | None,
        Option(
            metavar="TEXT|FILE", help="The passage that answers the question, or a second text."
        ),
    ] = None,
    chat: Annotated[bool, Option("--chat", help="Apply the model's chat template.")] = False,
    generate: Annotated[
        int | None, Option(metavar="N", help="Write up to N tokens, and explain them.")
    ] = None,
    answer: Annotated[
        str | None, Option(metavar="TEXT|FILE", help="Explain this answer, which you bring.")
    ] = None,
    of: Annotated[
        str | None, Option(metavar="WORDS", help="Also list the sources of this part of it.")
    ] = None,
    by: Annotated[
        str | None,
        Option(metavar="word|sentence|paragraph", help="Also list the sources in these pieces."),
    ] = None,
    image: Annotated[
        Path | None,
        Option(metavar="FILE", help="For a vision-language model, or a second image to compare."),
    ] = None,
    prompt: Annotated[
        list[str] | None,
        Option(
            metavar="TEXT", help="One that CLIP or SigLIP scores the image by. May be repeated."
        ),
    ] = None,
    check: Annotated[
        bool, Option("--check", help="Really remove the strongest parts, and show what happens.")
    ] = False,
    baseline: options.Baseline = "auto",
    names: options.Names = None,
    index: options.Index = None,
    rule: options.Rule = "chord",
    weights: options.Weights = None,
    size: options.Size = None,
    mean: options.Mean = None,
    std: options.Std = None,
    device: options.Device = None,
    json: options.Json = False,
    columns: Annotated[
        bool, Option("--columns", help="Keep a table's one-hot columns apart.")
    ] = False,
    **reading: Any,
) -> None:
    """Draw where one output comes from: in the input, along the depth, and by head or channel."""
    if (input is None) == (text is None):
        raise InvalidInput("Give one input: a file after the model, or a text with --text.")
    for given_path in input, image:
        if given_path and os.path.realpath(given_path) == os.path.realpath(out):
            raise InvalidInput(
                f"That would overwrite the input, {given_path}. Choose another name."
            )
    if by not in (None, "word", "sentence", "paragraph"):
        raise InvalidInput(f"--by is word, sentence or paragraph, not {by!r}.")

    from knowmat.explain.function import explain as explain_model
    from knowmat.inputs import open_inputs, texts
    from knowmat.report import files
    from knowmat.report.explanation_text import sources_text

    def text_or_file(words: str | None) -> str | Path | None:
        is_file = words and (os.path.isfile(words) or re.fullmatch(r"\S+\.(txt|text|md)", words))
        return Path(str(words)) if is_file else words

    if not files.is_page_path(out):
        files.check_figure_path(out, also=".html")
    given: object = input  # Words that name no file are a text.
    if input is None:
        given = open_inputs(text=text or ())
    elif os.path.exists(input) or Path(input).suffix in texts.SUFFIXES:
        given = Path(input)
    explained = explain_model(
        model,
        given,
        target=target,
        against=against,
        at=int(at) if at and at.removeprefix("-").isdecimal() else at,
        context=text_or_file(context),
        answer=text_or_file(answer),
        image=image,
        prompts=prompt or None,
        chat=chat,
        generate=generate,
        baseline=options.parse_baseline(baseline),
        index=index,
        rule=rule,
        names=names,
        groups="column" if columns else None,
        device=device,
        weights=weights,
        size=size,
        mean=mean,
        std=std,
        **reading,
    )
    sources = explained.sources(of, by or "sentence") if of or by else None
    if check:
        explained.check()
    explained.save(out)
    if json:
        asked = {} if sources is None else {"sources": sources.to_dict("records")}
        options.print_json(explained.to_dict() | asked | {"figure": out})
    else:
        print(explained)
        if sources is not None:
            print(f"\n{sources_text(sources, f'sources of “{of}”' if of else f'sources by {by}')}")
    say(f"Wrote {out}.")
