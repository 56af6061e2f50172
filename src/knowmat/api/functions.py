"""`matrix`, `matrices` and `features`."""

from typing import Any

from torch import Tensor, nn

from knowmat.api.batch import fill_batch
from knowmat.api.matrix import KnowledgeMatrix, lazy_matrix
from knowmat.api.slope import Held
from knowmat.contract.backends import check_backend
from knowmat.core.arguments import check_input, check_options
from knowmat.core.classes import Classes
from knowmat.core.outputs import Model
from knowmat.trace.features import penultimate
from knowmat.trace.freeze import trace


def matrix(
    model: Model,
    x: Tensor,
    classes: Classes | str | None = None,
    rule: str = "chord",
    backend: str = "auto",
    max_memory: int | None = None,
) -> KnowledgeMatrix:
    """The knowledge matrix of `model` at `x`. Records one forward pass; rows come on demand.

    Args:
        model: any callable from one tensor to a tensor, an object or dict with `logits`, or a
            tuple that starts with one. Outputs are flattened.
        x: what the model takes: a batch of one, or a 1-D vector.
        classes: output indices, or "top5" and the like. By default all.
        rule: "chord" freezes each nonlinearity as it acted; "tangent" is gradient × input;
            "hybrid" is chord, but follows queries and keys through the attention weights.
        backend: "auto", "dense" (PyTorch, any device) or "live" (CPU kernels, float32).
        max_memory: a budget for working memory, in bytes, beside the model and the result. The
            real peak can pass it by a few percent.
    """
    check_input(x, single=True)
    max_memory = check_options(model, classes, rule, max_memory)
    check_backend(backend, x)
    found = lazy_matrix(trace(model, x, rule), x, classes, rule, backend, max_memory)
    found.provenance = _provenance(model, found.provenance["fingerprint"])
    return found


def matrices(
    model: Model,
    batch: Tensor,
    classes: Classes | None = None,
    rule: str = "chord",
    backend: str = "auto",
    max_memory: int | None = None,
) -> Tensor:
    """The dense matrix at each `batch[i : i + 1]`, as (N, C, d + 1). Options are `matrix`'s.

    Small models run many samples at once, unless samples affect one another or the control flow.
    """
    return fill_batch(model, batch, classes, rule, backend, max_memory, scaled=True).matrices


def batch_matrices(
    model: Model,
    batch: Tensor,
    classes: Classes | None = None,
    rule: str = "chord",
    backend: str = "auto",
    max_memory: int | None = None,
) -> list[KnowledgeMatrix]:
    """`matrices`, as one `KnowledgeMatrix` a sample, each with its J in memory."""
    done = fill_batch(model, batch, classes, rule, backend, max_memory, scaled=False)
    provenance = _provenance(model, done.fingerprint)
    return [
        KnowledgeMatrix(
            Held(rows[:, :-1], float(done.residuals[i])),
            input=batch[i : i + 1].detach().clone(),
            logits=done.logits[i],
            bias=rows[:, -1],
            classes=done.classes,
            rule=rule,
            not_germ=done.not_germ[i],
            provenance=provenance,
        )
        for i, rows in enumerate(done.matrices)
    ]


def features(model: Model, batch: Tensor) -> Tensor:
    """Penultimate features, (N, p): the input of the last weight layer on the way to the output."""
    check_input(batch, single=False)
    if batch.ndim == 1:
        return penultimate(lambda x: model(x[0]), batch[None])
    return penultimate(model, batch)


def _provenance(model: Model, fingerprint: str) -> dict[str, Any]:
    name = type(model).__name__ if isinstance(model, nn.Module) else getattr(model, "__name__", "")
    return {"model": name or type(model).__name__, "fingerprint": fingerprint}
