"""Making sure that kept results came from this function, and not only from these weights."""

from collections.abc import Iterable

from torch import Tensor

from knowmat.attacks._pixels import require_eval
from knowmat.core.errors import StoreError
from knowmat.core.hashing import digest
from knowmat.core.pytorch import full_precision
from knowmat.core.sample import Sample
from knowmat.models import LoadedModel
from knowmat.runs.pool import Failure, attempt
from knowmat.runs.resume import same_outputs
from knowmat.runs.runner import Run
from knowmat.studies._subjects import logits


def check_function(run: Run, model: LoadedModel, samples: Iterable[Sample], folder: object) -> None:
    """Keep one input and its logits in the run, or compare with those that are there."""
    attempts = (attempt(_witness, model, sample) for sample in samples)
    # If there is none, every task will fail, and say why.
    witness = next((found for found in attempts if not isinstance(found, Failure)), None)
    name = digest([model.name, model.fingerprint, model.preprocessing.as_json()])
    if witness is None or (kept := run.note(name, witness)) is None:
        return
    x = kept["input"].to(witness["input"])
    now = attempt(_outputs, model, x)
    if isinstance(now, Failure) or not same_outputs(kept["logits"], now, x.dtype):
        raise StoreError(
            f"{folder} holds the results of another model called {model.name}, which gave other "
            "outputs on the same input. Nothing was overwritten. Choose another folder."
        )


def _witness(model: LoadedModel, sample: Sample) -> dict[str, Tensor]:
    x = model.prepare(sample).x
    require_eval(model.module, x)
    return {"input": x, "logits": _outputs(model, x)}


def _outputs(model: LoadedModel, x: Tensor) -> Tensor:
    with full_precision(x.device):
        return logits(model.module, x)
