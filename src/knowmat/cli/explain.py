"""`knowmat explain`: from a model's name and one input to a picture of why."""

import os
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
        Option(metavar="TEXT", help="The passage that answers the question, or a second text."),
    ] = None,
    chat: Annotated[bool, Option("--chat", help="Apply the model's chat template.")] = False,
    generate: Annotated[
        int | None, Option(metavar="N", help="Write up to N tokens, and explain each.")
    ] = None,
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
    if input is not None and os.path.realpath(input) == os.path.realpath(out):
        raise InvalidInput(f"That would overwrite the input, {input}. Choose another name.")

    from knowmat.explain.function import explain as explain_model
    from knowmat.inputs import open_inputs, texts
    from knowmat.report import files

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
        context=context,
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
    explained.save(out)
    if json:
        options.print_json(explained.to_dict() | {"figure": out})
    else:
        print(explained)
    say(f"Wrote {out}.")
