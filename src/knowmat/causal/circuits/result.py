"""`Circuit`: the scores of a model's edges, and their test by a real run."""

import numbers
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import pandas as pd
import torch
from torch import Tensor

from knowmat.causal.circuits.curve import Curve, curve_of, size_of, sizes_for
from knowmat.causal.circuits.file import write_circuit
from knowmat.causal.circuits.pairs import Metric, Question
from knowmat.causal.circuits.testing import Tester
from knowmat.core.arguments import whole
from knowmat.core.errors import InvalidInput, UnsupportedOperation, warn
from knowmat.core.interrupts import leaves_as_found

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_KEYS = ["sender", "receiver", "port"]


class Circuit:
    """Which part of a model feeds which, on average over pairs of inputs. Made by `circuit`.

    Attributes:
        effect: the mean real change of the output, clean less corrupt.
        nodes: by name, in the model's order: each one's `effect`, and its 95% interval from `low`
            to `high`. That is NaN for a single pair.
        edges: `sender`, `receiver`, `port` and `effect`, the largest in size first. A head's port
            is "q", "k" or "v", and any other "". The edges into a node sum to its effect, and so
            do those out of it.
        residual: the largest miss of such a sum.
        pairs: how many there were.
        model: the model's name.
        curve: the last one that `faithfulness` measured, if any.
    """

    def __init__(
        self,
        nodes: pd.DataFrame,
        edges: pd.DataFrame,
        residual: float,
        pairs: int,
        model: str,
        curve: Curve | None = None,
        tester: Tester | None = None,
    ) -> None:
        self.nodes, self.edges, self.residual = nodes, edges, residual
        self.effect = float(nodes["effect"].iloc[-1])
        self.pairs, self.model, self.curve, self._tester = pairs, model, curve, tester

    def __repr__(self) -> str:
        return (
            f"<Circuit of {self.model}: {len(self.nodes):,} nodes and {len(self.edges):,} edges, "
            f"effect {self.effect:.3g} over {self.pairs:,} pair{'s' * (self.pairs > 1)}>"
        )

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds no model."""
        return vars(self) | {"_tester": None}

    def largest(self, n: float) -> pd.DataFrame:
        """The `n` edges whose effects are largest in size. A fraction is a share of all edges."""
        order = self.edges["effect"].abs().to_numpy()
        return self.edges.iloc[(-order).argsort(kind="stable")[: self._count(n)]]

    @overload
    def faithfulness(self, n: None = None, *args: Any, **options: Any) -> Curve: ...
    @overload
    def faithfulness(self, n: float | pd.DataFrame, *args: Any, **options: Any) -> float: ...
    @overload
    def faithfulness(self, n: list[Any], *args: Any, **options: Any) -> list[float]: ...

    @leaves_as_found
    def faithfulness(
        self,
        n: Any = None,
        clean: Any = None,
        corrupt: Any = None,
        target: Any = None,
        against: Any = None,
        at: Any = None,
        metric: Metric | None = None,
    ) -> float | list[float] | Curve:
        """The share of the effect that some edges keep, in a real run with all others patched.

        A patched edge carries what its sender holds at the corrupt input. So no edges keep 0, and
        all keep 1.

        Args:
            n: the edges: a number for `largest`, or any rows of `edges`. A list of those gives a
                list, at less cost than a call for each. Without it, this gives a `Curve`.
            clean: other pairs to run, with `corrupt`. By default those that were scored.
            corrupt: as in `circuit`.
            target: for those pairs, if they do not share the first ones'.
            against: likewise.
            at: likewise.
            metric: likewise.
        """
        question = Question(target, against, at, metric)
        if (clean is None) != (corrupt is None) or (
            clean is None and any(v is not None for v in vars(question).values())
        ):
            raise InvalidInput("To run other pairs, or another target, give clean= and corrupt=.")
        if self._tester is None:
            return self._measured(n, clean)
        sizes = sizes_for(len(self.edges))
        circuits = [
            self._mask(own) for own in (sizes if n is None else n if isinstance(n, list) else [n])
        ]
        pairs = self._tester.pairs
        pairs = pairs if clean is None else self._tester.other_pairs(clean, corrupt, question)
        kept = self._tester.kept_by(circuits, pairs)
        if n is not None:
            return kept if isinstance(n, list) else kept[0]
        self.curve = curve_of(dict(zip(sizes, kept, strict=True)), len(pairs), clean is not None)
        return self.curve

    def plot(self, n: float | None = None) -> "Figure":
        """The graph of the `n` largest edges, by depth, beside the curve if that was measured."""
        from knowmat.report.circuit.figure import circuit_figure

        return circuit_figure(self, None if n is None else self._count(n))

    def save(self, path: str | os.PathLike[str], n: float | None = None) -> None:
        """Write a page (.html), a figure (.png, .svg, .pdf), DOT (.dot), or all numbers (.json).

        A page first measures the curve, unless there is one. `knowmat.load` opens the JSON.

        Args:
            path: its ending chooses the format.
            n: how many edges a figure or DOT has, and a page at first, as in `largest`.
        """
        from knowmat.report.circuit.files import check_circuit_path, save_circuit
        from knowmat.report.files import is_page_path

        path, count = Path(path).expanduser(), None if n is None else self._count(n)
        check_circuit_path(path, count)
        if path.suffix.lower() == ".json":
            write_circuit(
                path, self.nodes, self.edges, self.residual, self.pairs, self.model, self.curve
            )
            return
        if is_page_path(path) and self.curve is None and self._tester is not None:
            self._measure_if_possible()
        save_circuit(self, path, count)

    def _measure_if_possible(self) -> None:
        try:
            self.faithfulness()
        except UnsupportedOperation as error:
            warn(f"The page shows no faithfulness. {error}")

    def _count(self, n: float) -> int:
        total = len(self.edges)
        if isinstance(n, numbers.Real) and not isinstance(n, numbers.Integral):
            if not 0 <= n <= 1:
                raise InvalidInput(f"n is a number of edges, or a share of them up to 1; not {n}.")
            return size_of(float(n), total)
        return min(whole(n, "n", 0), total)

    def _mask(self, n: Any) -> Tensor:
        assert self._tester is not None
        graph, chosen = self._tester.graph, n if isinstance(n, pd.DataFrame) else self.largest(n)
        if not set(_KEYS) <= set(chosen.columns):
            raise InvalidInput("Give the edges as rows of C.edges, with sender, receiver and port.")
        ports = pd.MultiIndex.from_tuples(graph.ports)
        lines = ports.get_indexer(pd.MultiIndex.from_frame(chosen[_KEYS[1:]].fillna("")))
        senders = pd.Index(graph.names).get_indexer(chosen["sender"])
        is_known = (lines >= 0) & (senders >= 0) & graph.is_edge.numpy()[lines, senders]
        if not is_known.all():
            sender, receiver, port = chosen[_KEYS].iloc[is_known.argmin()]
            raise InvalidInput(
                f"There is no edge from {sender!r} to port {port!r} of {receiver!r}. Give rows of "
                "C.edges."
            )
        mask = torch.zeros_like(graph.is_edge)
        mask.numpy()[lines, senders] = True
        return mask

    def _measured(self, n: Any, clean: Any) -> float | Curve:
        """What a circuit from a file still knows."""
        if self.curve is not None and clean is None:
            if n is None:
                return self.curve
            if isinstance(n, int | float) and self._count(n) in self.curve.kept.index:
                return float(self.curve.kept[self._count(n)])
        known = "" if self.curve is None else " C.curve has what was measured before it was saved."
        raise InvalidInput(
            f"This circuit is from a file, and has no model to run.{known} Call knowmat.circuit "
            "again, and give its faithfulness these edges, as C.largest(n)."
        )
