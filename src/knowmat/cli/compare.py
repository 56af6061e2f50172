"""`knowmat compare`: the architectures study for two models, printed and not kept."""

from typing import Any

from knowmat.cli import options, study


@options.reads_inputs
def compare(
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
    device: options.Device = None,
    json: options.Json = False,
    **reading: Any,
) -> None:
    """How far apart two models' matrices are, beside an untrained and a shuffled control.

    Both get the first model's pixels. `knowmat study architectures` takes more models and machines.
    """
    from knowmat.studies import architectures

    given = {"count": count, "seed": seed, "probes": probes, "classes": classes, "rule": rule}
    model = {"weights": weights, "size": size, "mean": mean, "std": std, "device": device}
    keywords: dict[str, Any] = given | model | reading
    study.show(architectures([first, second], inputs, out=out, **keywords), json, out)
