"""`Attribution`: one row for each sample of a batch, in Captum's convention."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from knowmat.api.batch import fill_batch, starts_of
from knowmat.api.matrix import KnowledgeMatrix
from knowmat.api.recording import recorded
from knowmat.core.arguments import check_options
from knowmat.core.baseline import Baseline, is_number, rule_with
from knowmat.core.class_names import class_names_of
from knowmat.core.classes import Outputs, choose, class_items
from knowmat.core.errors import InvalidInput
from knowmat.core.given import Given, samples_of
from knowmat.core.interrupts import leaves_as_found
from knowmat.core.outputs import Model, Position, model_behind
from knowmat.core.padding import padding_of
from knowmat.trace.replay.jobs import as_job


class Attribution:
    """Contributions as Captum's methods give them, so that `captum.metrics` apply.

    The object itself is an `explain_func` for Quantus.

    Args:
        model: what `matrix` takes.
        rule: as in `matrix`.
        heatmap: give `M.heatmap`, shared evenly among channels, in place of the input columns.
        at: a position of the output, as in `matrix`.
    """

    def __init__(
        self,
        model: Model,
        rule: str = "chord",
        *,
        heatmap: bool = False,
        at: Position | None = None,
    ) -> None:
        check_options(model, None, rule, None)
        self._model, self._rule, self._heatmap, self._at = model, rule, heatmap, at

    def __call__(self, model: Model, inputs: Any, targets: Any, **options: Any) -> np.ndarray:
        """`attribute` as Quantus calls it: on arrays, and for the model that it passes.

        Some metrics pass a changed copy of the model. Of `options`, only `device` and
        `baselines` are read.
        """
        batch = torch.as_tensor(inputs, device=options.get("device"))
        module = model_behind(model)
        weights = module.parameters() if isinstance(module, torch.nn.Module) else ()
        weight = next((w for w in weights if w.is_floating_point()), batch)
        batch = batch.to(weight) if batch.is_floating_point() else batch.to(weight.device)
        theirs = Attribution(model, self._rule, heatmap=self._heatmap, at=self._at)
        return theirs.attribute(batch, targets, baselines=options.get("baselines")).cpu().numpy()

    @leaves_as_found
    def attribute(
        self,
        inputs: Any,
        target: Any = None,
        additional_forward_args: Any = None,
        baselines: Baseline = None,
    ) -> Any:
        """Each entry's contribution to its sample's target, in the shape of `inputs`.

        Args:
            inputs: a batch, or a tuple of batches, which gives a tuple.
            target: an output's index, name or index tuple, or a list or tensor with one for each
                sample. None is for a model with one output. Given a mask, a negative position
                counts back from the sample's last real one.
            additional_forward_args: further arguments of the model, held constant. Tensors as long
                as the batch are cut into samples.
            baselines: as `matrix` takes one, and a tuple for a tuple. As in Captum, a batch as long
                as `inputs` has one for each sample. Any other batch is a background for all.
        """
        varied = inputs if isinstance(inputs, tuple) else (inputs,)
        extra = () if additional_forward_args is None else additional_forward_args
        extra = extra if isinstance(extra, tuple) else (extra,)
        if not varied or not all(isinstance(x, Tensor) and x.ndim and len(x) for x in varied):
            raise InvalidInput(
                "inputs is a tensor with samples along its first axis, or a tuple of them. For "
                "Quantus, pass the Attribution itself as explain_func."
            )
        targets = _for_each_sample(target, len(varied[0]))
        rule = rule_with(self._rule, baselines)
        is_plain = len(varied) == 1 and varied[0].is_floating_point() and varied[0].ndim > 1
        if is_plain and not extra and not self._heatmap and self._at is None:
            starts = _starts(baselines, varied)
            found: tuple[Tensor, ...] = (self._together(varied[0], targets, rule, starts),)
        else:
            own = _baseline_of_each(baselines, varied)
            samples = list(zip(samples_of(varied + extra), targets, own, strict=True))

            def one_by_one(model: Model) -> list[list[Tensor]]:
                job = Attribution(model, self._rule, heatmap=self._heatmap, at=self._at)
                return [job._alone(sample, len(varied), *rest) for sample, *rest in samples]

            each = as_job(one_by_one, self._model, len(samples), are_alike=self._at is None)
            found = tuple(torch.cat(parts) for parts in zip(*each, strict=True))
        return found if isinstance(inputs, tuple) else found[0]

    def _together(
        self, batch: Tensor, targets: list[Any], rule: str, starts: list[Tensor | None]
    ) -> Tensor:
        first = _of_sample(starts, 0)
        output = recorded(self._model, batch[:1], rule, baseline=first).trace.output
        outputs = Outputs.of(output, class_names_of(self._model, targets))
        _check_one_output(targets[0], output.numel())
        index = choose([own or 0 for own in targets], output.numel(), outputs=outputs)
        own = torch.tensor(index)[:, None]
        done = fill_batch(self._model, batch, [0], rule, "auto", None, True, own, starts[0])
        return done.matrices[:, 0, :-1].reshape(batch.shape)

    def _alone(self, sample: Any, count: int, target: Any, baseline: Baseline) -> list[Tensor]:
        found = self._row(sample, range(count, len(sample)), target, baseline)
        _check_one_output(target, found.shape[0])
        results = [found.logits.new_zeros(x.shape) for x in sample[:count]]
        if self._heatmap:
            assert found.inside is not None
            parts = found.about.columns.mapped(found.input.shape)
            each = zip(parts, found.inside.maps(torch.tensor([0])), strict=True)
            for part, maps in each:
                whole = results[int(part.key)]
                shape = [n if axis in maps.axes else 1 for axis, n in enumerate(whole.shape)]
                whole += maps.heatmap().view(shape) * math.prod(shape) / whole.numel()
        else:
            row = found.dense()[0]
            for part in found.parts:
                results[int(part.key)] += row[part.columns].view(part.shape)
        return results

    def _row(self, sample: Any, hold: range, target: Any, baseline: Baseline) -> KnowledgeMatrix:
        recording = recorded(self._model, sample, self._rule, hold, self._at, baseline=baseline)
        is_index = isinstance(target, tuple) and self._at is None
        if is_index and (padding := padding_of(self._model, Given(sample, hold))):
            target = padding.index(recording.trace.output.shape, target)
        classes = None if target is None else [target]
        return recording.matrix(classes, class_names_of(self._model, classes))


def _starts(baselines: Baseline, inputs: tuple[Tensor, ...]) -> list[Tensor | None]:
    """For each input, `starts` as in `fill_batch`."""
    each = baselines if isinstance(baselines, tuple) else (baselines,) * len(inputs)
    if len(each) != len(inputs):
        raise InvalidInput(f"baselines has {len(each)} entries for {len(inputs)} inputs.")
    found = [starts_of(baseline, batch) for baseline, batch in zip(each, inputs, strict=True)]
    count = len(inputs[0])
    return [s.transpose(0, 1) if s is not None and s.shape[1] == count else s for s in found]


def _baseline_of_each(baselines: Baseline, inputs: tuple[Tensor, ...]) -> list[Baseline]:
    """A number, or "blur", is only for the inputs that it fits, which `matrix` finds."""
    count = len(inputs[0])
    if is_number(baselines) or isinstance(baselines, str):
        return [baselines] * count
    starts = _starts(baselines, inputs)
    return [_of_sample(starts, number) for number in range(count)]


def _of_sample(starts: list[Tensor | None], number: int) -> Baseline:
    own = tuple(None if stack is None else stack[number % len(stack)] for stack in starts)
    return own if any(stack is not None for stack in own) else None


def _for_each_sample(target: Any, count: int) -> list[Any]:
    if hasattr(target, "tolist"):
        target = torch.as_tensor(target).flatten().tolist()
        target = target[0] if len(target) == 1 else target
    if not isinstance(target, list):
        return [None if target is None else class_items([target])[0]] * count
    if len(target) != count:
        raise InvalidInput(f"target has {len(target)} entries for {count} samples. Give one each.")
    return class_items(target)


def _check_one_output(target: Any, count: int) -> None:
    if target is None and count > 1:
        raise InvalidInput(f"The model has {count:,} outputs. Choose among them with target=.")
