"""The real runs behind `Circuit.faithfulness`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from knowmat.causal.circuits.batches import Batches
from knowmat.causal.circuits.nodes import Choice
from knowmat.causal.circuits.pairs import Pairs, Question
from knowmat.causal.circuits.patched import PatchedRuns
from knowmat.causal.circuits.scoring import Graph
from knowmat.core.errors import InvalidInput
from knowmat.core.progress import Progress
from knowmat.core.pytorch import exact

_ROUNDINGS = 2


@dataclass(frozen=True, eq=False)
class Tester:
    """What a circuit keeps of the call that made it."""

    pairs: Pairs
    choice: Choice
    graph: Graph
    batch_size: int | None
    shown: bool

    def other_pairs(self, clean: Any, corrupt: Any, question: Question) -> Pairs:
        """What held for all of the first pairs holds for these too, unless it is given anew."""
        own, asked = vars(self.pairs.question), vars(question)
        if question.metric is not None:
            own = own | {"target": None, "against": None}
        elif question.target is not None:
            own = own | {"metric": None}
        for name, first in own.items():
            if asked[name] is None and (callable(first) or _is_for_each(first)):
                raise InvalidInput(
                    f"The circuit's pairs each had their own {name}. Give these theirs, as {name}=."
                )
        given = {name: first if asked[name] is None else asked[name] for name, first in own.items()}
        return Pairs(self.pairs.model, clean, corrupt, Question(**given))

    @torch.inference_mode(False)
    def kept_by(self, circuits: Sequence[Tensor], pairs: Pairs) -> list[float]:
        """The share of the effect that each keeps. A circuit is a mask like `Graph.is_edge`."""
        batches = Batches(pairs, self.choice, self.batch_size)
        held = batches.wiring(batches.first).numbers_held
        kept, effect, rounding = torch.zeros(len(circuits), dtype=torch.float64), 0.0, 0.0
        with Progress("Patching edges", len(pairs) * len(circuits), self.shown) as bar:
            for batch in batches.each(held):
                wiring, trace = batches.wiring(batch), batch.recording.trace
                self.graph.check(wiring, batch)
                with exact(trace.x.device):
                    runs = PatchedRuns(wiring)
                    whole, none = (end.cpu().double() for end in runs.ends)
                    for number, circuit in enumerate(circuits):
                        kept[number] += (runs.outputs(circuit & wiring.is_edge).cpu() - none).sum()
                        bar.advance(len(batch.numbers))
                effect += float((whole - none).sum())
                rounding += trace.eps * float((whole.abs() + none.abs()).sum())
                del batch, wiring, trace, runs
        refuse_no_effect(effect / len(pairs), rounding / len(pairs))
        return (kept / effect).tolist()


def refuse_no_effect(effect: float, rounding: float) -> None:
    if abs(effect) <= _ROUNDINGS * rounding:
        raise InvalidInput(
            f"The pairs make no real difference: on average the output changes by {effect:.2g}, "
            "which is rounding. Check target and against, and that no pairs undo one another, as "
            "when some have clean and corrupt swapped."
        )


def _is_for_each(given: Any) -> bool:
    return isinstance(given, list) or getattr(given, "ndim", 0) > 0
