"""`prepare`."""

from collections.abc import Iterable

from knowmat.api.recording import recorded
from knowmat.core.arguments import check_options
from knowmat.core.given import Inputs, Key, is_batch, samples_of
from knowmat.core.interrupts import leaves_as_found
from knowmat.core.outputs import Model, Position, own_model
from knowmat.trace.replay.prepared import PreparedModel


@leaves_as_found
def prepare(
    model: Model,
    example: Inputs,
    rule: str = "chord",
    *,
    hold: Iterable[Key] = (),
    at: Position | None = None,
) -> Model:
    """Record and freeze `model` once, so that each later input costs only its arithmetic.

    Every function takes the result in the model's place. It gives the results of the model as it
    is now, or an error. It holds a copy of the weights, and up to two more in a packed order.

    Args:
        example: an input, as `matrix` takes it. Of a batch, the first sample is taken. Other
            shapes, options and branches are recorded when they first come.
        rule, hold, at: as in the calls of `matrix` that will follow.
    """
    check_options(model, None, rule, None)
    prepared = PreparedModel(own_model(model))
    example = samples_of(example)[0] if is_batch(example) else example
    recorded(prepared, example, rule, hold, at, baseline=example if rule == "secant" else None)
    prepared.confirm()
    return prepared
