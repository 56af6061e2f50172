"""The slope block of a traced model: has a back end compute its rows, and checks them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import torch
from torch import Tensor

from knowmat.contract import probed
from knowmat.contract.backends import Chooser, Seeds
from knowmat.contract.budget import Budget, push_rows
from knowmat.contract.check import Check
from knowmat.contract.contributions import Contributions
from knowmat.contract.plan import Plan
from knowmat.core.errors import InvalidInput
from knowmat.core.fingerprint import fingerprint
from knowmat.core.memory import allocate
from knowmat.core.pytorch import exact
from knowmat.quiver import Gather, Quiver, View
from knowmat.trace.result import Trace

_BLOCK_BYTES = 1 << 28
_PREPARED_REPEATS = 100  # A model is prepared for many calls, which repay loading kernels.


class Traced:
    """A `Slope` computed on demand, for one sample or for a batch of independent ones.

    Args:
        samples: how many samples the traced input holds. Only `fill` serves more than one.
        own_classes: (samples, len(classes)), if each sample has its own in place of `classes`.
        repeats: how many such batches the caller has, which counts towards the choice of back end.
    """

    def __init__(
        self,
        trace: Trace,
        classes: list[int],
        backend: str,
        max_memory: int | None,
        samples: int = 1,
        repeats: float = 1,
        own_classes: Tensor | None = None,
    ) -> None:
        self.trace, self._device = trace, trace.x.device
        self.classes, self.backend, self.max_memory = classes, backend, max_memory
        self.fingerprint = trace.fingerprint or fingerprint(trace.weights)
        with exact(self._device):
            logits = trace.output.reshape(samples, -1)
            quiver = trace.quiver.then(View.reshape(tuple(trace.output.shape), tuple(logits.shape)))
            if own_classes is not None or not _are_all(classes, logits.shape[1]):
                picked = torch.as_tensor(classes) if own_classes is None else own_classes
                starts = logits.shape[1] * torch.arange(samples, device=self._device)
                index = starts[:, None] + picked.to(self._device)
                logits = logits.flatten()[index]
                quiver = quiver.then(Gather(quiver.shapes[-1], tuple(index.shape), index))
            self.quiver = quiver
            self._budget = Budget(quiver, trace.x, max_memory)
            self._plan = Plan(quiver, trace.x, self.fingerprint, trace.packing)
            if trace.fingerprint is not None and repeats == 1:
                repeats = _PREPARED_REPEATS
            self._chooser = Chooser(backend, self._plan, self._budget, repeats)
            self.check = Check(trace, quiver, logits)

    def __deepcopy__(self, memo: object) -> "Traced":
        return self

    def __reduce__(self) -> NoReturn:
        raise InvalidInput(
            "A lazy matrix refers to its model's weights, and cannot be pickled. Use M.save(path), "
            "or pickle M.dense()."
        )

    @property
    def residual(self) -> float | None:
        return None if self.check.residuals is None else float(self.check.residuals.max())

    @property
    def contributions(self) -> Contributions:
        packing = self.trace.packing
        quiver = self.quiver if packing is None else packing.applied_to(self.quiver, fold=False)
        return Contributions(quiver, self.trace.x, self.check, self._budget)

    def bias(self, index: Tensor | slice = slice(None)) -> Tensor:
        """The bias column of these rows, (samples, rows). Rows that were computed have theirs."""
        with exact(self._device):
            if (known := self.check.known_bias(index)) is not None:
                return known.clone()
        with self.computing():
            return self.check.bias(index).clone()

    def row_biases(self, index: Tensor | slice) -> Tensor:
        """`bias`, where there is one sample."""
        return self.bias(index)[0]

    def head(self) -> Tensor | None:
        with self.computing():
            return None if self._plan.cut is None else self._plan.cut.head

    def body(self) -> Iterator[Tensor]:
        with self.computing():
            cut, x = self._plan.cut, self.check.x
        count = self.quiver.shapes[-1][1] if cut is None else cut.width
        fitting = max(1, min(_BLOCK_BYTES, self._budget.available() // 4) // x.nbytes)
        step = fitting // 64 * 64 if fitting >= 64 else fitting
        sums = []
        for index in torch.arange(count, device=self._device).split(step):
            with self.computing():
                block = allocate((1, len(index), x.shape[1]), x, "Set a lower max_memory.")
                if cut is None:
                    self._fill(index, block, None)
                else:
                    seeds = self._basis(cut.body, index)
                    backend, _ = self._chooser.pull_rows(cut.body, seeds, block, count)
                    sums.append(backend.measure_and_scale(block, x, self.check.probe, None))
                    # Before the last block leaves, since a caller need not ask for more.
                    if index[-1] == count - 1:
                        self._check_factors(cut.head, torch.cat(sums, 2))
            yield block[0]

    def rows(self, index: Tensor, out: Tensor, scale: Tensor | None = None) -> None:
        self.fill(index, out[None], None if scale is None else scale[None])

    def fill(self, index: Tensor, out: Tensor, scale: Tensor | None) -> None:
        """`rows` for every sample: `out` is (samples, len(index), d) and `scale` (samples, d)."""
        with self.computing():
            self._fill(index, out, scale)

    def pull(self, u: Tensor) -> Tensor:
        with self.computing():
            u, x = u.clone(), self.check.x
            out = allocate((1, len(u), x.shape[1]), x, "Multiply by fewer vectors at a time.")
            backend, _ = self._chooser.pull_rows(
                self.quiver, lambda a, b: u[a:b, None], out, len(u)
            )
            self.check.products(backend.measure_and_scale(out, x, self.check.probe, None), u)
            return out[0]

    def push(self, v: Tensor) -> Tensor:
        with self.computing():
            return push_rows(self.quiver, v, self._budget.available())

    @contextmanager
    def computing(self, is_fresh: bool = False) -> Iterator[None]:
        """The block for any work on the quiver, which shares the model's weights.

        Args:
            is_fresh: no code of the user's has run since this was made, so they are unchanged.
        """
        may_differ = not is_fresh and self.trace.fingerprint is None
        with exact(self._device):
            if may_differ and fingerprint(self.trace.weights) != self.fingerprint:
                raise InvalidInput(
                    "The model's weights have changed since this matrix was made, and its rows are "
                    "computed on demand. Call knowmat.matrix again. To keep a matrix across "
                    "training steps, save it first or make it from copy.deepcopy(model)."
                )
            yield

    def _fill(self, index: Tensor, out: Tensor, scale: Tensor | None) -> None:
        rows, chooser, check = len(index), self._chooser, self.check
        cut = self._plan.cut_for(rows, chooser.ranked(rows)[0].row_cost, self._budget.available())
        if cut is None:
            seeds = self._basis(self.quiver, index)
            backend, bias = chooser.pull_rows(self.quiver, seeds, out, rows)
        else:
            # The right factor is built in the result's first rows, and multiplied out in place.
            seeds = self._basis(cut.body, torch.arange(cut.width, device=self._device))
            backend, bias = chooser.pull_rows(cut.body, seeds, out[:, : cut.width], rows)[0], None
            backend.expand_in_place(cut.head[index], out[0])
        key = probed.job_key(self.quiver, backend, rows)
        probe = None if probed.has_passed(key) and not check.is_probe_pushed else check.probe
        check.rows(backend.measure_and_scale(out, check.x, probe, scale), index, bias)
        probed.note_passed(key)

    def _check_factors(self, head: Tensor, sums: Tensor) -> None:
        factors = torch.stack([head, head.abs()] * 2)
        self.check.rows(sums @ factors.mT, torch.arange(len(head), device=self._device))

    def _basis(self, quiver: Quiver, index: Tensor) -> Seeds:
        shape = quiver.shapes[-1]

        def seeds(first: int, end: int) -> Tensor:
            hot = self.check.x.new_zeros(end - first, shape[-1])
            hot.scatter_(1, index[first:end, None], 1)
            return hot if len(shape) == 1 else hot[:, None].expand(-1, *shape)

        return seeds


def _are_all(classes: list[int], count: int) -> bool:
    return len(classes) == count and classes == list(range(count))
