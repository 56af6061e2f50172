"""The matrices of a batch as a store keeps them: J apart from the input, and with their records."""

from dataclasses import dataclass

from torch import Tensor

from knowmat.api.batch import Batch, fill_batch, starts_of
from knowmat.api.matrix import KnowledgeMatrix
from knowmat.api.recording import name_of
from knowmat.api.slope import Held
from knowmat.core.baseline import Baseline, in_words, rule_with
from knowmat.core.classes import Classes
from knowmat.core.outputs import Model
from knowmat.core.records import About, Origin, Readout


@dataclass(frozen=True, eq=False)
class BatchMatrices:
    """Index it for a sample's `KnowledgeMatrix`, which has its J in memory.

    Attributes:
        inputs: (N, ...).
        done: its matrices are [J | c].
        starts: as in `fill_batch`.
    """

    inputs: Tensor
    done: Batch
    rule: str
    about: About
    starts: Tensor | None

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, number: int) -> KnowledgeMatrix:
        done, rows = self.done, self.done.matrices[number]
        return KnowledgeMatrix(
            Held(rows[:, :-1], float(done.residuals[number])),
            input=self.inputs[number][None].clone(),
            logits=done.logits[number],
            bias=rows[:, -1],
            classes=done.classes[number].tolist(),
            rule=self.rule,
            not_germ=done.not_germ[number],
            about=self.about,
            baseline=None if self.starts is None else self.starts[number % len(self.starts)],
        )


def batch_matrices(
    model: Model,
    batch: Tensor,
    classes: Classes | str | None = None,
    rule: str = "chord",
    backend: str = "auto",
    max_memory: int | None = None,
    baseline: Baseline = None,
) -> BatchMatrices:
    """The arguments are those of `matrices`."""
    rule, starts = rule_with(rule, baseline), starts_of(baseline, batch)
    done = fill_batch(model, batch, classes, rule, backend, max_memory, False, starts=starts)
    about = About(origin=Origin(model=name_of(model), fingerprint=done.fingerprint))
    if starts is not None:
        about |= About(readout=Readout(baseline=in_words(baseline, starts.shape[1])))
    return BatchMatrices(batch.detach(), done, rule, about, starts)
