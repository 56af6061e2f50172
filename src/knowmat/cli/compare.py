"""`knowmat compare`: the architectures study for two models, printed and not kept."""

from functools import wraps
from typing import Any

from knowmat.cli import options, study


def _parameters(
    first: options.ModelName,
    second: options.ModelName,
    inputs: options.Inputs = None,
    out: options.Out = None,
    count: study.Count = 8,
    seed: study.Seed = 0,
    probes: study.Probes = 32,
    classes: study.Rows = None,
    rule: options.Rule = "chord",
    weights: study.Checkpoints = None,
    size: options.Size = None,
    mean: options.Mean = None,
    std: options.Std = None,
    layout: options.Layout = None,
    label: options.Label = None,
    header: options.Header = None,
    encoding: options.Encoding = None,
    sheet: options.Sheet = None,
    features: options.Features = None,
    ignore: options.Ignore = None,
    device: options.Device = None,
    json: options.Json = False,
) -> None:
    """The parameters of `compare`. Most go to the study as they are."""


@wraps(_parameters, assigned=["__annotations__"])
def compare(first: str, second: str, inputs: Any, json: bool, **given: Any) -> None:
    """How far apart two models' matrices are, beside an untrained and a shuffled control.

    Both get the first model's pixels. `knowmat study architectures` takes more models and machines.
    """
    from knowmat.studies import architectures

    study.show(architectures([first, second], inputs, **given), json, given["out"])
