"""The list of claims, and the loop that checks them."""

import numbers
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from knowmat.claims import geometry, identities, witnesses
from knowmat.claims.examples import examples
from knowmat.claims.findings import Audit, Finding, Inapplicable, Measured
from knowmat.claims.geometry import coherence
from knowmat.claims.identities import invariance
from knowmat.claims.subject import Subject
from knowmat.core.errors import Inexact, InvalidInput, TooLarge, UnsupportedOperation
from knowmat.core.interrupts import leaves_as_found
from knowmat.core.progress import Progress
from knowmat.inputs import open_inputs
from knowmat.models import LoadedModel, as_model

Claim = tuple[str, str, Callable[[], Measured]]

_OF_MODEL: list[tuple[str, str, Callable[[Subject], Measured]]] = [
    ("row_sums", "Each row sums to its output", identities.row_sums),
    ("probes", "Rows pulled back equal columns pushed forward", identities.probes),
    ("autograd", "M is gradient × input, with the biases' share last", identities.autograd),
    ("as_given", "The same, on the model and input as given", identities.as_given),
    ("germ", "M and x determine the function near x", identities.germ),
    (
        "zero_coordinate",
        "M loses the germ where xᵢ = 0; [J | c] keeps it",
        identities.zero_coordinate,
    ),
    ("teleport", "Teleportation keeps M", partial(invariance, "teleport", signs=True)),
    ("permute", "Permuting neurons keeps M", partial(invariance, "permute")),
    ("rescale", "Rescaling neurons keeps M", partial(invariance, "rescale")),
    ("widen", "Wider layers keep M", partial(invariance, "widen", factor=1.125)),
    ("deepen", "More layers keep M", partial(invariance, "deepen")),
    ("fold", "Folding batch norms keeps M", partial(invariance, "fold")),
    (
        "hidden_distance",
        "Rescaling moves hidden distances, and not d_M",
        identities.hidden_distance,
    ),
    ("equivariance", "M is equivariant under input permutations", identities.equivariance),
    (
        "linear_equivariance",
        "[J | c] is equivariant under any linear action",
        identities.linear_equivariance,
    ),
    ("convexity", "Class regions are convex", geometry.convexity),
    ("split", "ΔM is an orthogonal sum, visible + invisible", geometry.split),
    ("one_region", "Inside one region, ΔM = [J·diag(δ) | 0]", geometry.one_region),
    ("coherence_one", "There, changing one coordinate gives A = 1", partial(coherence, 1)),
    ("coherence_bound", "There, changing k coordinates gives A ≤ k", partial(coherence, 4)),
]
_OF_SEGMENT = {
    "smooth_plus_jumps": "Across walls, ΔM = smooth + jumps",
    "invisible_jumps": "The jumps have zero row sums",
    "integrated_gradients": "The smooth part is integrated gradients",
    "hamming_bound": "The Hamming distance is at most the crossings",
    "parity": "The two have the same parity",
}
_WITNESSES: list[Claim] = [
    ("same_activations", "Witness: same activations, different germs", witnesses.same_activations),
    ("one_two_one", "Witness: 1–2–1 networks, same M, not isomorphic", witnesses.one_two_one),
    ("hard_tanh", "Witness: hard-tanh keeps row sums, not the germ", witnesses.hard_tanh),
    ("close_functions", "Witness: ε-close functions, unbounded drift", witnesses.close_functions),
]


@leaves_as_found
@torch.inference_mode(False)
def audit(
    model: Any = None, x: Tensor | None = None, *, seed: int = 0, progress: bool = False
) -> Audit:
    """Check the paper's identities on a float64 copy of a model, and build its witnesses.

    Args:
        model: an `nn.Module`, or a name such as "timm:resnet18.a1_in1k". By default, two small
            built-in networks.
        x: an input, as for `matrix`. A named image model gets random pixels by default.

    Returns:
        A mapping from each claim's name to its finding; `passed` says whether none failed.
    """
    if not isinstance(seed, numbers.Integral):
        raise InvalidInput(f"seed must be an integer, not {seed!r}.")
    defaults: list[str] = []
    if model is None:
        if x is not None:
            raise InvalidInput("An input was given without a model. Give both, or neither.")
        name, cases = "the built-in networks", examples(int(seed))
    else:
        loaded = as_model(model)
        if not isinstance(loaded.module, nn.Module):
            raise InvalidInput(
                "The audit converts and changes weights, so it needs an nn.Module. Wrap the call "
                "in a module that holds the model."
            )
        name, cases = loaded.name, [(loaded.module, _pixels(loaded, seed) if x is None else x)]
        defaults = loaded.defaults.notes(images=getattr(cases[0][1], "ndim", 0) == 4)
    subjects = [Subject(module, example, int(seed)) for module, example in cases]
    claims = list(zip(*map(_claims, subjects), strict=True))
    findings = {}
    with Progress("Checking claims", len(claims), progress) as bar:
        for claim, *others in claims:
            finding = _check(*claim)
            if others and finding.verdict == "not applicable":
                finding = _check(*others[0])
                finding = replace(finding, note=f"{finding.note}, on the perceptron".strip(", "))
            findings[finding.name] = finding
            bar.advance()
    return Audit(name, findings, tuple(defaults))


def _claims(subject: Subject) -> Iterator[Claim]:
    segment = geometry.Segment(subject)
    yield from ((name, claim, partial(check, subject)) for name, claim, check in _OF_MODEL)
    yield from ((name, claim, getattr(segment, name)) for name, claim in _OF_SEGMENT.items())
    yield from _WITNESSES


def _check(name: str, claim: str, check: Callable[[], Measured]) -> Finding:
    try:
        measured = check()
    except (Inapplicable, UnsupportedOperation, InvalidInput) as error:
        # A nearby input may be invalid, by lying outside the model's domain.
        return Finding(name, claim, "not applicable", note=str(error))
    except TooLarge as error:
        return Finding(name, claim, "too large", note=str(error))
    except Inexact as error:
        return Finding(name, claim, "fail", note=str(error))
    passes = measured.holds and measured.error <= measured.tolerance
    figures = float(measured.error), float(measured.tolerance)
    return Finding(name, claim, "pass" if passes else "fail", *figures, measured.note)


def _pixels(model: LoadedModel, seed: int) -> Tensor:
    if (size := model.preprocessing.size) is None or model.tokenizer is not None:
        raise InvalidInput(
            f"{model.name} does not say what input it takes. Give one: x in Python, and INPUT, "
            "--text or --size on the command line."
        )
    generator = torch.Generator().manual_seed(int(seed) % 2**64)
    pixels = torch.rand(1, model.preprocessing.channels or 3, *size, generator=generator)
    return model.prepare(open_inputs(pixels, layout="NCHW")[0]).x
