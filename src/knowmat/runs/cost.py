"""A look at a few inputs before a run: how large its results are, and how long they take."""

import re
import statistics
import time
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from knowmat.api.matrix import KnowledgeMatrix
from knowmat.core.attempts import Failure, attempt
from knowmat.core.errors import InvalidInput, KnowmatError, TooLarge
from knowmat.core.sample import Sample
from knowmat.models import LoadedModel, Prepared
from knowmat.runs.recipe import BUNDLE_BYTES, Recipe, background_count, dense_size
from knowmat.runs.tasks import TasksFailed
from knowmat.store.matrix_file import baseline_size

BUNDLE_COUNT = 256

_SAMPLE_COUNT = 8
# A long run pays less for each input with larger files and tasks: by at most these factors.
_FILE_GROWTH, _TASK_GROWTH, _FEWEST_TASKS = 4, 16, 20
# A batch takes two more passes than it has samples, to check its ends.
_LEAST_BATCH = 16
_HEADER_BYTES = 700


@dataclass(frozen=True)
class Cost:
    """The disk and time that a run needs, estimated from one input that works.

    Attributes:
        given, sample: that input, before and after it was prepared.
        scale: the mean size of a few inputs, in units of this one's.
        on_cluster: tasks then stay small, to keep any number of workers busy.
    """

    model: LoadedModel
    recipe: Recipe
    given: Sample
    sample: Prepared
    matrix: KnowledgeMatrix
    scale: float
    on_cluster: bool

    @property
    def bytes_each(self) -> float:
        size: float = self.recipe.stored_size(self.matrix)
        if self.recipe.baseline and self.recipe.baseline.is_shared and self.recipe.group is None:
            in_a_file = min(self.per_file, self.recipe.inputs)
            size -= baseline_size(self.matrix) * (1 - 1 / in_a_file)
        return size * self.scale + _HEADER_BYTES

    @property
    def per_file(self) -> int:
        return self._grown(max(1, min(BUNDLE_COUNT, self._fitting)), _FILE_GROWTH)

    @property
    def per_task(self) -> int:
        return self._grown(self.per_file, _TASK_GROWTH)

    def _grown(self, count: int, growth: int) -> int:
        """A multiple of `count`."""
        if self.on_cluster or self.batch_shape is None or self.recipe.inside:
            return count
        most = min(self._fitting, self.recipe.inputs // _FEWEST_TASKS, growth * BUNDLE_COUNT)
        return count * max(1, most // count)

    @property
    def _fitting(self) -> int:
        """By the size before any group sums, which is what sets a task's time and memory."""
        size = dense_size(self.matrix) * background_count(self.matrix) * self.scale
        return int(BUNDLE_BYTES / size)

    @property
    def batch_shape(self) -> torch.Size | None:
        """The shape of the inputs to compute together."""
        fits = min(BUNDLE_COUNT, self._fitting) >= _LEAST_BATCH
        together = fits and not self.matrix.about.columns.inputs
        return self.sample.x.shape if together and not self.recipe.needs_texts else None

    def seconds(self, count: int) -> float:
        """Time to compute `count` matrices here, from one batch or one block of rows."""
        with warnings.catch_warnings(action="ignore"):
            each = self._seconds_each(count)
            if each * count > 30:  # The first call may have loaded or compiled kernels.
                each = min(each, self._seconds_each(count))
        return each * count * self.scale

    def _seconds_each(self, count: int) -> float:
        start = time.perf_counter()
        if self.batch_shape is not None:
            enough = max(_LEAST_BATCH, self.per_task // background_count(self.matrix))
            batch = torch.cat([self.sample.x] * min(count, enough))
            if not isinstance(attempt(self.recipe.together, self.model, batch), Failure):
                return (time.perf_counter() - start) / len(batch)
        start = time.perf_counter()
        recipe = self.recipe.for_sample(self.model, self.given, self.sample.inputs)
        matrix = recipe.trace(self.model, self.sample)
        head = matrix.slope.head()
        traced = time.perf_counter()
        block = attempt(next, matrix.slope.body())
        rows = matrix.shape[0] if head is None else head.shape[1]
        blocks = 1 if isinstance(block, Failure) else rows / max(len(block), 1)
        return traced - start + (time.perf_counter() - traced) * blocks


def estimate_cost(
    model: LoadedModel, recipe: Recipe, samples: Sequence[Sample], on_cluster: bool
) -> Cost:
    """Trace one of the inputs. A fault that all those tried share is raised before the run."""
    inputs = _readable_inputs(model, samples)
    mean = statistics.fmean(prepared.x.numel() for _, prepared in inputs)
    errors: list[Exception] = []
    for sample, prepared in sorted(inputs, key=lambda pair: abs(pair[1].x.numel() - mean)):
        try:
            with warnings.catch_warnings(action="ignore"):  # The run itself will give them.
                matrix = recipe.for_sample(model, sample, prepared.inputs).trace(model, prepared)
                if background_count(matrix) > 1:  # Only rows show a fault in its later inputs.
                    matrix.rows_at(torch.tensor([0]))
        except (InvalidInput, TooLarge) as error:
            errors.append(error)
        except KnowmatError:
            raise
        except Exception as error:
            errors.append(_model_error(model, prepared, error))
        else:
            scale = mean / prepared.x.numel()
            return Cost(model, recipe, sample, prepared, matrix, scale, on_cluster)
    raise errors[0]


def _readable_inputs(
    model: LoadedModel, samples: Sequence[Sample]
) -> list[tuple[Sample, Prepared]]:
    """A few readable inputs, spread over the list."""
    step = max(1, len(samples) // _SAMPLE_COUNT)
    inputs, failures = [], {}
    for first in range(step):
        for sample in samples[first::step]:
            try:
                inputs.append((sample, model.prepare(sample, several=True)))
            except KnowmatError as error:
                if len(samples) == 1:
                    raise
                failures[sample.name] = str(error)
        if inputs:
            return inputs
        if len(failures) >= 100:
            break
    tried = "" if len(failures) == len(samples) else " tried, from all over the list,"
    reason = next(iter(failures.values()))
    message = f"None of the {len(failures):,} inputs{tried} is usable. The first: {reason}"
    raise TasksFailed(message, failures)


def _model_error(model: LoadedModel, sample: Prepared, cause: Exception) -> InvalidInput:
    advice = "State the shape that it takes with --size CxHxW, or an array's axes with --layout."
    if columns := sample.about.columns.names:
        given = ", ".join(columns if len(columns) <= 12 else [*columns[:6], "...", *columns[-6:]])
        advice = f"It was given the columns {given}. Keep one back with --label, or head it 'id'."
    if sample.x.dtype == torch.float64 and re.search("dtype|Double|double", str(cause)):
        advice = "A bare function gets the input's own dtype. Convert it there, with x.float()."
    error = InvalidInput(
        f"{model.name} failed on {sample.about.origin.name}, of shape {tuple(sample.x.shape)} "
        f"and {sample.x.dtype}: {type(cause).__name__}: {cause}. {advice}"
    )
    error.__cause__ = cause
    return error
