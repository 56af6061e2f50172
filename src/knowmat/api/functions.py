"""`matrix`, `matrices` and `features`."""

from collections.abc import Iterable

from torch import Tensor

from knowmat.api.batch import fill_batch, starts_of
from knowmat.api.matrix import KnowledgeMatrix
from knowmat.api.recording import recorded
from knowmat.core.arguments import check_input, check_options
from knowmat.core.baseline import Baseline, rule_with
from knowmat.core.class_names import class_names_of
from knowmat.core.classes import Classes
from knowmat.core.errors import InvalidInput
from knowmat.core.given import Inputs, Key, is_one_real_tensor, samples_of
from knowmat.core.interrupts import leaves_as_found
from knowmat.core.memory import allocate
from knowmat.core.outputs import Model, Position, own_model
from knowmat.trace.features import penultimate
from knowmat.trace.replay.jobs import as_job


@leaves_as_found
def matrix(
    model: Model,
    x: Inputs,
    classes: Classes | str | None = None,
    rule: str = "chord",
    backend: str = "auto",
    max_memory: int | None = None,
    *,
    hold: Iterable[Key] = (),
    at: Position | None = None,
    baseline: Baseline = None,
) -> KnowledgeMatrix:
    """The knowledge matrix of `model` at `x`. Records one forward pass; rows come on demand.

    Args:
        model: any callable that returns a tensor, an object or dict with `logits`, or a tuple that
            starts with one. Outputs are flattened.
        x: what the model takes: a batch of one, a 1-D vector, a tuple of arguments or a mapping of
            keywords. Each real entry is a column, and so is each integer that is looked up in an
            embedding.
        classes: output indices, names or index tuples; or "top5" and the like. By default all.
        rule: "chord" freezes each nonlinearity as it acted; "tangent" is gradient × input;
            "hybrid" is chord, but follows queries and keys through the attention weights;
            "paper" is chord with the paper's slope f(z)/z, also where f(0) is not 0.
        backend: "auto", "dense" (PyTorch, any device), "live" (kernels for many rows, float32) or
            "few_rows" (CPU kernels for 2 to 12 rows of a convolutional network).
        max_memory: a budget for working memory, in bytes, beside the model and the result. The
            real peak can pass it by a few percent.
        hold: the positions or keys of inputs to take as constants.
        at: a position of the output, picked before `classes`: a number for outputs of shape
            (1, positions, classes), and a tuple for (1, classes, height, width). Given a mask, a
            negative one counts back from the last real position.
        baseline: measure from a second input b, by the secant rule. The input columns then sum to
            Ψ(x) − Ψ(b), and the last column is Ψ(b). It is like `x`; or a number; or "blur" for an
            image; or a batch, a background whose matrices are averaged.
    """
    max_memory = check_options(model, classes, rule, max_memory)
    recording = recorded(model, x, rule, hold, at, backend, baseline)
    return recording.matrix(classes, class_names_of(model, classes), backend, max_memory)


@leaves_as_found
def matrices(
    model: Model,
    batch: Inputs,
    classes: Classes | str | None = None,
    rule: str = "chord",
    backend: str = "auto",
    max_memory: int | None = None,
    *,
    hold: Iterable[Key] = (),
    at: Position | None = None,
    baseline: Baseline = None,
) -> Tensor:
    """The dense matrix at each `batch[i : i + 1]`, as (N, C, d + 1). Options are `matrix`'s.

    Small models run many samples at once, unless samples affect one another or the control flow.
    With "top5" and the like, each sample has its own classes, the largest first. Of several inputs,
    those as long as the first are cut into samples, and the others are shared. A batch as the
    `baseline` is a background for every sample, whatever its length.
    """
    if is_one_real_tensor(batch):
        batch = check_input(batch, single=False, batched=True)
        if at is None and not hold:
            options = classes, rule_with(rule, baseline), backend, max_memory
            starts = starts_of(baseline, batch)
            return fill_batch(model, batch, *options, scaled=True, starts=starts).matrices
    samples, hold = samples_of(batch), hold if isinstance(hold, int | str) else list(hold)

    def one_by_one(model: Model) -> Tensor:
        for number, sample in enumerate(samples):
            options = classes, rule, backend, max_memory
            found = matrix(model, sample, *options, hold=hold, at=at, baseline=baseline)
            if number == 0:
                layout = found.shape, found.columns
                out = allocate((len(samples), *found.shape), found.logits, "Pass fewer samples.")
            elif (found.shape, found.columns) != layout:
                raise InvalidInput(
                    f"Sample {number} has other rows or columns than sample 0, so their matrices "
                    "do not stack. Use knowmat.matrix."
                )
            out[number] = found.dense()
        return out

    return as_job(one_by_one, model, len(samples), max_memory, are_alike=at is None)


@leaves_as_found
def features(model: Model, batch: Tensor) -> Tensor:
    """Penultimate features, (N, p): the input of the last weight layer on the way to the output."""
    check_input(batch, single=False)
    model = own_model(model)
    if batch.ndim == 1:
        return penultimate(lambda x: model(x[0]), batch[None])
    return penultimate(model, batch)
