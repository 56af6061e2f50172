"""`knowmat audit`: the paper's claims, checked numerically."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from knowmat.cli import options
from knowmat.core.errors import InvalidInput


@options.reads_inputs
def audit(
    model: Annotated[
        str | None,
        Argument(metavar="[MODEL]", help="As for compute. By default, small built-in networks."),
    ] = None,
    input: Annotated[
        Path | None,
        Argument(metavar="[INPUT]", help="Its first sample is used. By default, random pixels."),
    ] = None,
    text: Annotated[
        str | None, Option("--text", metavar="TEXT", help="The input of a language model.")
    ] = None,
    weights: options.Weights = None,
    size: options.Size = None,
    mean: options.Mean = None,
    std: options.Std = None,
    seed: Annotated[int, Option("--seed", metavar="N", help="For every random choice.")] = 0,
    json: options.Json = False,
    **reading: Any,
) -> None:
    """Check each of the paper's identities on a model, and build its witnesses."""
    from knowmat.claims.audit import audit as run_audit
    from knowmat.inputs import open_inputs
    from knowmat.models import ModelSpec

    loaded = x = None
    if input is not None and text is not None:
        raise InvalidInput("The audit takes one input. Give INPUT or --text, not both.")
    if model is not None:
        loaded = ModelSpec.parse(model, weights=weights, size=size, mean=mean, std=std).load()
        if input is not None or text is not None:
            inputs = open_inputs(input or (), text=() if text is None else text, **reading)
            x = loaded.prepare(inputs[0]).x
    elif any(option is not None for option in (text, weights, size, mean, std, *reading.values())):
        raise InvalidInput("These options describe a model or its input. Name a MODEL too.")
    result = run_audit(loaded, x, seed=seed, progress=loaded is not None)
    if json:
        findings = [asdict(finding) for finding in result.values()]
        fields = {key: getattr(result, key) for key in ("model", "defaults", "passed")}
        options.print_json(fields | {"findings": findings})
    else:
        print(result)
    if not result.passed:
        raise Exit(1)
