"""The live back end for CUDA: runs a `live_plan` with Triton, which loads only when it is used.

Its speed depends on the card. So "auto" tries one block here and one on the dense back end, once
for each model, and keeps what it found.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from types import ModuleType

import torch
from torch import Tensor

from knowmat.contract.backends.dense import Dense
from knowmat.contract.backends.interface import Seeds
from knowmat.contract.backends.planned import Planned
from knowmat.contract.live_plan.lister import Lister
from knowmat.contract.live_plan.steps import Program
from knowmat.core.errors import KnowmatError, TooLarge, warn
from knowmat.quiver import Quiver

# A smaller job is over before the trial, and the compiling, could repay themselves.
LEAST_WORK = 5e11
TRIAL_ROWS = 64
_AGREEMENT = 1e-3
_TILE_BYTES = 1 << 28


@dataclass(frozen=True)
class _Trial:
    """Seconds: to plan, and for each row here and on the dense back end."""

    planning: float
    live_row: float
    dense_row: float


class Gpu(Planned):
    """Once a kernel fails, the dense back end finishes this matrix, and "auto" tries no other."""

    trials: dict[object, _Trial] = {}  # noqa: RUF012
    has_failed = False
    _is_broken = False

    @staticmethod
    def refusal(x: Tensor) -> str | None:
        if not x.is_cuda or x.dtype == torch.float64:
            return (
                f"runs in float32 on the CPU or with CUDA, and the input is {x.dtype} on {x.device}"
            )
        return None if find_spec("triton") else "needs Triton on a GPU: pip install triton"

    def pays_off(self, rows: int, repeats: float) -> bool:
        plan = self.plan
        is_large = rows >= TRIAL_ROWS and rows * repeats * plan.quiver.cost >= LEAST_WORK
        if Gpu.has_failed or not is_large:
            return False
        key = plan.weights_key, plan.quiver.shapes[0], plan.x.device
        with suppress(TooLarge), self._failures_noted():
            if key not in Gpu.trials and (trial := self._try()):
                Gpu.trials[key] = trial
        found = Gpu.trials.get(key)
        return found is not None and found.planning + rows * found.live_row < rows * found.dense_row

    def pull_rows(self, quiver: Quiver, seeds: Seeds, out: Tensor) -> Tensor | None:
        if not self._is_broken:
            with self._failures_noted():
                return super().pull_rows(quiver, seeds, out)
        return Dense(self.plan, self.budget).pull_rows(quiver, seeds, out)

    def expand_in_place(self, head: Tensor, out: Tensor) -> None:
        depth, head = head.shape[1], head.contiguous()
        room = min(_TILE_BYTES, self.budget.available() // 2)
        for part in out.split(max(1, room // (4 * depth)), 1):
            body = part[:depth].clone(memory_format=torch.contiguous_format)
            if not self._is_broken:
                with self._failures_noted():
                    _runner().expand(head, body, part)
                    continue
            part[:depth] = body
            super().expand_in_place(head, part)

    @contextmanager
    def _failures_noted(self) -> Iterator[None]:
        """Go on after the block if it fails, with no program and no kernels."""
        try:
            yield
        except KnowmatError:
            raise
        except torch.OutOfMemoryError:
            self._is_broken, self._program = True, None
        except Exception as error:  # Triton, the compiler and the driver each have their own.
            self._give_up(f"failed ({type(error).__name__}: {str(error).strip()[:200]})")

    def _give_up(self, reason: str) -> None:
        Gpu.has_failed, self._is_broken, self._program = True, True, None
        warn(f"The Triton kernels {reason}, so the dense back end runs in their place.")

    def _try(self) -> _Trial | None:
        """Run, check and time the kernels that a job would."""
        quiver, x = self.plan.quiver, self.plan.x
        shape, generator = quiver.shapes[-1], torch.Generator().manual_seed(0)
        seeds = torch.randn(TRIAL_ROWS, *shape, generator=generator).to(x)
        head = torch.randn(TRIAL_ROWS, TRIAL_ROWS, generator=generator).to(x)
        theirs, ours = x.new_empty(2, shape[0], TRIAL_ROWS, x.numel() // shape[0])

        def seconds(pull_rows: Callable[..., object], out: Tensor) -> float:
            return _timed(lambda: pull_rows(quiver, lambda a, b: seeds[a:b], out), out)

        dense, live = Dense(self.plan, self.budget), super().pull_rows
        dense_block = min(seconds(dense.pull_rows, theirs), seconds(dense.pull_rows, theirs))
        seconds(live, ours)  # It compiles the kernels.
        live_block = seconds(live, ours)
        self._program = None
        planning = seconds(live, ours) - live_block
        dense.expand_in_place(head, theirs[0])
        _runner().expand(head, ours[0].clone(), ours[0])
        if not (ours - theirs).norm() <= _AGREEMENT * theirs.norm():
            self._give_up("disagree with PyTorch")
            return None
        return _Trial(planning, live_block / TRIAL_ROWS, dense_block / TRIAL_ROWS)

    def _lister(self) -> Lister:
        from knowmat.contract.backends.gpu.lister import TensorLister

        return TensorLister()

    def _run(self, program: Program, seeds: Seeds, out: Tensor, room: int) -> None:
        _runner().run(program, seeds, out, room)


def _runner() -> ModuleType:
    from knowmat.contract.backends.gpu import runner

    return runner


def _timed(call: Callable[[], object], out: Tensor) -> float:
    """Reading a number waits for the device."""
    float(out[0, 0, 0])
    start = time.perf_counter()
    call()
    float(out[0, 0, 0])
    return time.perf_counter() - start
