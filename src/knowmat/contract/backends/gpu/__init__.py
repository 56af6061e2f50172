"""The live back end for CUDA: runs a `live_plan` with Triton, which loads only when it is used.

Its speed depends on the card. So "auto" tries one block here and one on the dense back end, once
for each model, and keeps what it found.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec

import torch
from torch import Tensor

from knowmat.contract.backends.dense import Dense
from knowmat.contract.backends.interface import Backend, Seeds
from knowmat.contract.backends.planned import Planned
from knowmat.contract.live_plan.lister import Lister
from knowmat.contract.live_plan.steps import Program
from knowmat.core.errors import TooLarge, warn

# A smaller job is over before the trial, and the compiling, could repay themselves.
LEAST_WORK = 5e11
TRIAL_ROWS = 64
_AGREEMENT = 1e-3


@dataclass(frozen=True)
class _Trial:
    """Seconds: to plan, and for each row here and on the dense back end."""

    planning: float
    live_row: float
    dense_row: float


class Gpu(Planned):
    trials: dict[object, _Trial] = {}  # noqa: RUF012
    has_failed = False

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
        if key not in Gpu.trials and (trial := self._try()):
            Gpu.trials[key] = trial
        found = Gpu.trials.get(key)
        return found is not None and found.planning + rows * found.live_row < rows * found.dense_row

    def _try(self) -> _Trial | None:
        quiver, x = self.plan.quiver, self.plan.x
        shape = quiver.shapes[-1]
        seeds = torch.randn(TRIAL_ROWS, *shape, generator=torch.Generator().manual_seed(0)).to(x)
        theirs, ours = x.new_empty(2, shape[0], TRIAL_ROWS, x.numel() // shape[0])

        def seconds(backend: Backend, out: Tensor) -> float:
            return _timed(lambda: backend.pull_rows(quiver, lambda a, b: seeds[a:b], out), out)

        dense = Dense(self.plan, self.budget)
        dense_block = min(seconds(dense, theirs), seconds(dense, theirs))
        try:
            seconds(self, ours)  # It compiles the kernels.
            live_block = seconds(self, ours)
            self._program = None
            planning = seconds(self, ours) - live_block
        except (TooLarge, torch.OutOfMemoryError):
            return None
        except Exception as error:  # Triton, the compiler and the driver each have their own.
            _give_up(f"failed ({type(error).__name__}: {str(error).strip()[:200]})")
            return None
        if not (ours - theirs).norm() <= _AGREEMENT * theirs.norm():
            _give_up("disagree with PyTorch")
            return None
        return _Trial(planning, live_block / TRIAL_ROWS, dense_block / TRIAL_ROWS)

    def expand_in_place(self, head: Tensor, out: Tensor) -> None:
        from knowmat.contract.backends.gpu import runner

        runner.expand_in_place(head, out, self.budget.available())

    def _lister(self) -> Lister:
        from knowmat.contract.backends.gpu.lister import TensorLister

        return TensorLister()

    def _run(self, program: Program, seeds: Seeds, out: Tensor, room: int) -> None:
        from knowmat.contract.backends.gpu import runner

        runner.run(program, seeds, out, room)


def _timed(call: Callable[[], object], out: Tensor) -> float:
    """Reading a number waits for the device."""
    float(out[0, 0, 0])
    start = time.perf_counter()
    call()
    float(out[0, 0, 0])
    return time.perf_counter() - start


def _give_up(reason: str) -> None:
    Gpu.has_failed = True
    warn(f"The Triton kernels {reason}, so the dense back end runs in their place.")
