"""A real run of one batch, in which each edge carries its sender's numbers or the corrupt ones.

The model's own operations run again, for each port on the senders that it is to see. No slope is
used. Only where the stream is affine in the senders is it summed from their changes.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from knowmat.causal.circuits.ports import along, indices_of, writing
from knowmat.causal.circuits.senders import Sent, last_uses, sent_through
from knowmat.causal.circuits.wiring import Receiver, Wiring
from knowmat.core.errors import Inexact, UnsupportedOperation
from knowmat.core.pytorch import matmul
from knowmat.trace.secant.pairing import are_equal
from knowmat.trace.tape import Value

_INPUT = 0  # Its place among the nodes.


class PatchedRuns:
    """It is refused unless the operations give the model's own outputs, at both inputs.

    Attributes:
        ends: those outputs, at clean and at corrupt.
    """

    def __init__(self, wiring: Wiring) -> None:
        recording, steps = wiring.recording, wiring.steps
        if recording.steered is not None:
            raise UnsupportedOperation(
                f"Python's own code follows the result of {recording.steered}, as it does to "
                "choose experts or a branch. So the model cannot run with its edges patched. Test "
                "the nodes with knowmat.intervene, or write the choice with torch.where."
            )
        self._wiring, self._steps, self._like = wiring, steps, recording.trace.x
        self._affine = self._affine_values()
        cores = {value for receiver in wiring.receivers.values() for value in receiver.core.values}
        still = {s for value in cores for s in steps[value].sources if wiring.is_still(s)}
        early = {s for v, step in steps.items() if v not in wiring.early for s in step.sources}
        early = (early | wiring.read | still) & wiring.early
        self._clean = self._plain_run(0, early)
        self._corrupt = self._plain_run(1, {*early, *wiring.sites, *self._affine, steps.output})
        self._still = {value: self._clean[value] for value in still}
        if not all(are_equal(own, self._corrupt[value]) for value, own in self._still.items()):
            raise UnsupportedOperation(
                "A mask inside the model follows the input, and changes nothing that the scores "
                "see, so no edge stands for it. Use pairs that have their padding in one place."
            )
        self._now: dict[Value, Tensor] = {}
        self._sent: dict[Value, Sent | None] = {}
        assert recording.trace.start is not None
        self.ends: tuple[Tensor, ...] = ()
        self.ends = self.outputs(wiring.is_edge), self._corrupt[steps.output][0]
        self._check(self.ends[0], recording.trace.output, "clean")
        self._check(self.ends[1], recording.trace.start, "corrupt")

    def outputs(self, kept: Tensor) -> Tensor:
        """For each pair. `kept` is (ports, nodes), and marks the edges that are not patched."""
        if self.ends and kept.equal(self._wiring.is_edge):
            return self.ends[0]
        for value, receiver in self._wiring.receivers.items():
            self._now[value] = self._received(receiver, kept[receiver.lines])
        found = self._now[self._steps.output][0]
        self._now, self._sent = {}, {}
        return found.to(self._like.dtype)

    def _affine_values(self) -> set[Value]:
        """Those of the stream that are affine in what the nodes hold."""
        wiring, found = self._wiring, set()
        for value in self._steps.before(wiring.read, wiring.passes_on):
            if value not in wiring.early and value not in wiring.sites:
                step = self._steps[value]
                known = (
                    s in found or s in wiring.early or not wiring.passes_on(s) for s in step.sources
                )
                if step.is_affine and all(known):
                    found.add(value)
        return found

    def _plain_run(self, side: int, wanted: set[Value]) -> dict[Value, Tensor]:
        """At clean, which is side 0, or at corrupt."""
        starts = self._wiring.recording.starts
        stacks = {value: ends[side][None] for value, ends in starts.items()}
        values = self._steps.before(wanted, lambda value: value not in starts)
        return self._run([v for v in values if v not in starts], stacks, wanted)

    def _run(
        self, values: Sequence[Value], stacks: dict[Value, Tensor], wanted: set[Value]
    ) -> dict[Value, Tensor]:
        done = last_uses(values, self._steps)
        for value in values:
            stacks[value] = self._steps[value].run(stacks)
            for source in set(done[value]) - wanted:
                stacks.pop(source, None)
        return {value: stacks[value] for value in wanted}

    def _received(self, receiver: Receiver, kept: Tensor) -> Tensor:
        """What the site holds, as a stack of one."""
        site, core, ports = receiver.site, receiver.core, receiver.ports
        if not kept.any():
            return self._corrupt[site.value]
        worlds, of_port = kept.unique(dim=0, return_inverse=True)
        if len(worlds) == 1:
            return self._seen([site.value], worlds, site.value)[site.value]
        pairs = list(zip(core.entries, core.weights, strict=True))
        starts = [self._steps[entry].sources[0] if own else entry for entry, own in pairs]
        seen = self._seen(starts, worlds, site.value)
        turns, count = ports.turns[ports.nodes], len(ports.in_turn)
        stacks = dict(self._still)
        for (entry, weights), start, reads in zip(pairs, starts, ports.reads, strict=True):
            given = seen[start].expand(len(worlds), *start.shape)
            if weights is None:
                used = reads[:, 0]
                stacks[entry] = given[
                    of_port.new_zeros(count).index_put_((turns[used],), of_port[used])
                ]
                continue
            out = self._like.new_zeros(count, *entry.shape)
            for turn, world in (
                torch.stack([turns, of_port], 1)[reads.any(1)].unique(dim=0).tolist()
            ):
                channels = indices_of(reads[(turns == turn) & (of_port == world)].any(0))
                own = writing(weights, channels).push(given[world, None].to(out.dtype))
                out[turn][along(weights, channels)] = own[0]
            bias = self._steps[entry].bias
            stacks[entry] = (out if bias is None else out.add_(bias)).to(entry.dtype)
        by_turn = self._run(core.values, stacks, {site.value})[site.value]
        found = by_turn[:1]
        for stack, is_own in zip(by_turn[1:], site.spread(ports.in_turn)[1:], strict=False):
            found = stack.where(is_own, found)
        return found

    def _seen(self, ends: list[Value], worlds: Tensor, receiver: Value) -> dict[Value, Tensor]:
        """A row for each world, which says whose present numbers it sees: (worlds, nodes)."""
        wiring = self._wiring

        def is_run(value: Value) -> bool:
            if value is receiver:
                return True
            return (
                value not in self._clean and value not in self._affine and wiring.passes_on(value)
            )

        values = self._steps.before(ends, is_run)
        stacks: dict[Value, Tensor] = {}
        done = last_uses([value for value in values if is_run(value)], self._steps)
        for value in values:
            if value in self._affine:
                stacks[value] = self._summed(value, worlds)
            elif value in self._clean:
                is_clean = worlds[:, _INPUT].view(-1, *(1,) * len(value.shape))
                stacks[value] = self._chosen(is_clean, self._clean[value], value)
            elif value is receiver or value not in wiring.sites:
                stacks[value] = self._steps[value].run(stacks)
            else:
                site = wiring.sites[value]
                is_kept = site.spread(worlds[:, wiring.numbers[value]])
                own = self._chosen(is_kept, self._now[value], value)
                if value in wiring.partial:
                    own = own.where(site.labels >= 0, self._steps[value].run(stacks))
                stacks[value] = own
            for source in set(done.get(value, ())).difference(ends):
                stacks.pop(source, None)
        return stacks

    def _chosen(self, is_kept: Tensor, now: Tensor, value: Value) -> Tensor:
        if is_kept.all() or not is_kept.any():
            return now if is_kept.all() else self._corrupt[value]
        return now.where(is_kept.to(now.device), self._corrupt[value])

    def _summed(self, value: Value, worlds: Tensor) -> Tensor:
        corrupt = self._corrupt[value]
        if (sent := self._sent_to(value)) is None:
            return corrupt
        kept = worlds[:, sent.nodes].to(self._like)
        change = matmul(kept, sent.stack.reshape(len(sent.nodes), -1))
        return change.view(len(worlds), *value.shape).add_(corrupt).to(corrupt.dtype)

    def _sent_to(self, end: Value) -> Sent | None:
        wiring, sent = self._wiring, self._sent
        for value in self._steps.before([end], lambda v: v in self._affine and v not in sent):
            if value in sent:
                continue
            if value in self._affine:
                sent[value] = sent_through(self._steps[value], sent)
                continue
            now, corrupt = (
                (self._now if value in wiring.sites else self._clean)[value],
                self._corrupt[value],
            )
            if now is corrupt or (value in wiring.early and now.equal(corrupt)):
                sent[value] = None
                continue
            change = now[0].to(self._like.dtype) - corrupt[0].to(self._like.dtype)
            site = wiring.sites.get(value)
            sent[value] = (
                Sent.at(site, wiring.numbers[value], change)
                if site
                else Sent([_INPUT], change[None])
            )
        return sent[end]

    def _check(self, found: Tensor, expected: Tensor, side: str) -> None:
        trace = self._wiring.recording.trace
        assert trace.start is not None
        sizes = [trace.output.abs().max(), trace.start.abs().max()]
        sizes += [
            size
            for value, size in self._wiring.recording.sizes.items()
            if value in self._wiring.sites
        ]
        if not (miss := float((found - expected).abs().max())) <= trace.eps**0.5 * float(
            max(sizes)
        ):
            raise Inexact(
                f"The model's operations, run again at {side}, miss its own output by {miss:.2g}. "
                "So a patched run would not be the model's. Try float64, and please report it."
            )
