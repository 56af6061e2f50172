"""Labels from ImageNet's folder names mean nothing to a model with other classes."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from knowmat.core.errors import warn
from knowmat.core.sample import Sample
from knowmat.models import LoadedModel
from knowmat.runs.tasks import first_success
from knowmat.trace.record import record

_IMAGENET_CLASSES = 1000


def own_labels(model: LoadedModel, samples: Sequence[Sample]) -> Sequence[Sample]:
    """The samples, without such labels unless the model has ImageNet's 1,000 outputs."""
    count = first_success(partial(_outputs, model), (s for s in samples if s.wnid))
    if count in (None, _IMAGENET_CLASSES):
        return samples
    warn(
        f"Folders named by ImageNet wnid give no labels in this run, because {model.name} has "
        f"{count:,} outputs and not 1,000. To label the files, name their folders 0, 1, 2, ..."
    )
    return [replace(s, label=None, wnid=False) if s.wnid else s for s in samples]


def _outputs(model: LoadedModel, sample: Sample) -> int:
    return record(model.module, model.prepare(sample).x).output.tensor.numel()
