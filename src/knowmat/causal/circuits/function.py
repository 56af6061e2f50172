"""`circuit`: which part of a model feeds which, between clean inputs and corrupt ones."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.special import stdtrit

from knowmat.api.recording import name_of
from knowmat.causal.circuits.batches import Batches
from knowmat.causal.circuits.nodes import Choice
from knowmat.causal.circuits.pairs import Metric, Pairs, Question
from knowmat.causal.circuits.result import Circuit
from knowmat.causal.circuits.scoring import Scored, prune, scored
from knowmat.causal.circuits.testing import Tester, refuse_no_effect
from knowmat.core.arguments import check_options, whole
from knowmat.core.errors import warn
from knowmat.core.interrupts import leaves_as_found
from knowmat.core.outputs import Model, Position, Wrapper, own_model


@leaves_as_found
@torch.inference_mode(False)
def circuit(
    model: Model,
    clean: Any,
    corrupt: Any,
    target: Any = None,
    against: Any = None,
    at: Position | list[Position] | None = -1,
    nodes: Sequence[str] | None = None,
    metric: Metric | None = None,
    *,
    most_units: int = 100,
    batch_size: int | None = None,
    progress: bool = True,
) -> Circuit:
    """Split the change of an output, from corrupt inputs to clean ones, among a model's edges.

    An edge is the secant rule's contribution along the paths from one node to another that pass
    no third. All are scored from two passes and one pull, and their sums are checked.

    Args:
        model: what `matrix` takes.
        clean: a list of what `matrix` takes, or a batch. Pairs may differ in length.
        corrupt: for each of those, an input of the same shape. Or a single one for all.
        target: the output to follow: an index or a name, or a list with one for each pair. By
            default the largest at clean, against the largest other one at corrupt.
        against: an output to take off it, likewise.
        at: the position in an output of (1, positions, classes), or a list of them. Padding does
            not count.
        nodes: names as in `intervene`, where "NAME[*]" is every head, neuron or channel. By
            default each head, and each other branch that joins the main stream. There are also
            always "input" and "output".
        metric: in place of the target, `metric(output, i)` gives one number from what the model
            returns for an input of pair i. The pairs then run one by one.
        most_units: how many of the neurons and channels of all "NAME[*]" get edges: those with the
            largest effects. The others of each layer make one node, "NAME[rest]".
        batch_size: how many pairs of one length run together. By default as many as pay.
        progress: show a progress bar.
    """
    check_options(model, None, "secant", None)
    choice, most_units = Choice.of(nodes), whole(most_units, "most_units", 1)
    batch_size = None if batch_size is None else whole(batch_size, "batch_size", 1)
    pairs = Pairs(own_model(model), clean, corrupt, Question(target, against, at, metric))
    batches = Batches(pairs, choice, batch_size)
    prune(batches, most_units, progress)
    found = scored(batches, progress)
    table = _node_table(found)
    effect, low, high = table.iloc[-1]
    refuse_no_effect(effect, found.rounding)
    if low < 0 < high:
        warn(
            f"The pairs' mean effect, {effect:.2g}, cannot be told from zero: its 95% interval is "
            f"{low:.2g} to {high:.2g}. Shares of it say little. Use more pairs, or pairs that "
            "change the answer in one direction."
        )
    tester = Tester(pairs, batches.choice, found.graph, batch_size, progress)
    return Circuit(
        table,
        _edge_table(found),
        found.residual,
        len(pairs),
        name_of(model.wrapped if isinstance(model, Wrapper) else model),
        None,
        tester,
    )


def _node_table(found: Scored) -> pd.DataFrame:
    """With Student's interval for the mean."""
    effects, count = found.effects.numpy(), len(found.effects)
    mean = effects.mean(0)
    half = (
        stdtrit(count - 1, 0.975) * effects.std(0, ddof=1) / math.sqrt(count)
        if count > 1
        else np.nan
    )
    columns = {"effect": mean, "low": mean - half, "high": mean + half}
    return pd.DataFrame(columns, index=pd.Index(found.graph.names, name="name"))


def _edge_table(found: Scored) -> pd.DataFrame:
    graph = found.graph
    order = found.edges[graph.is_edge].abs().argsort(descending=True, stable=True)
    lines, senders = graph.is_edge.nonzero()[order].T.numpy()
    names, ports = np.array(graph.names, dtype=object), np.array(graph.ports, dtype=object)
    columns = {"sender": names[senders], "receiver": ports[lines, 0], "port": ports[lines, 1]}
    return pd.DataFrame(columns | {"effect": found.edges.numpy()[lines, senders]})
