"""Which labels and class names of the inputs, or of the user, apply to a model's outputs."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from knowmat.api.recording import recorded
from knowmat.core.attempts import first_success
from knowmat.core.errors import InvalidInput, warn
from knowmat.core.sample import Sample
from knowmat.models.model import LoadedModel
from knowmat.trace.record import record

_IMAGENET_CLASSES = 1000


def own_labels(
    model: LoadedModel, samples: Sequence[Sample], count: int | None = None
) -> Sequence[Sample]:
    """The samples, without labels from ImageNet's folder names unless the model has its classes.

    Args:
        count: the number of the model's outputs, if the caller has run it.
    """
    count = count or first_success(partial(_outputs, model), (s for s in samples if s.wnid))
    if count in (None, _IMAGENET_CLASSES) or not any(s.wnid for s in samples):
        return samples
    warn(
        f"Folders named by ImageNet wnid give no labels in this run, because {model.name} has "
        f"{count:,} outputs and not 1,000. To label the files, name their folders 0, 1, 2, ..."
    )
    return [replace(s, label=None, wnid=False) if s.wnid else s for s in samples]


def _outputs(model: LoadedModel, sample: Sample) -> int:
    prepared = model.prepare(sample, several=True)
    if prepared.arguments is not None:
        return recorded(model.module, prepared.arguments).trace.output.numel()
    return record(model.module, prepared.x).output.tensor.numel()


def with_names(
    model: LoadedModel, samples: Sequence[Sample], given: Sequence[str], count: int | None = None
) -> LoadedModel:
    """The model with the class names `given`. One with no names takes those of its inputs' file."""
    listed = {id(sample.classes): sample.classes for sample in samples if sample.classes}
    in_files = set(listed.values())
    if not given and (model.class_names or len(in_files) != 1):
        return model
    names = given or in_files.pop()
    count = count or first_success(partial(_outputs, model), samples[:100])
    if given and count not in (None, len(given)):
        raise InvalidInput(
            f"--names gives {len(given):,} names, and {model.name} has {count:,} outputs. Give "
            "one name a line, in the order of the outputs, with no header."
        )
    return replace(model, class_names=names) if given or count == len(names) else model
