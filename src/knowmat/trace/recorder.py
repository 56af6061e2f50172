"""The dispatch mode that writes the tape."""

from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from knowmat.core import pytorch
from knowmat.core.errors import KnowmatError, UnsupportedOperation
from knowmat.core.pytorch import DispatchMode, Op
from knowmat.trace import rules
from knowmat.trace.custom import custom_rules
from knowmat.trace.guards import Guard, escape_error, training_error
from knowmat.trace.lookups import Lookups
from knowmat.trace.memory import Memory
from knowmat.trace.pairs import stored_pairs
from knowmat.trace.room import Room
from knowmat.trace.samples import Samples
from knowmat.trace.script.scribe import Scribe
from knowmat.trace.signature import IGNORE_SELF, Signature, signature_of
from knowmat.trace.tape import Call, Frozen, Place, Value, leaves, substituted


class Recorder(DispatchMode):
    """Runs each operation as it is, and notes those that touch something input-dependent.

    Args:
        rule: the one that the tape will be frozen by, if any.
        scribe: also writes the pass down, so that it can run again.

    Attributes:
        error: the first refusal, kept in case the model's own code catches it.
        literals: how many tensors the pass has made from Python's data.
        failure: the message of an operation that failed.
        samples: follows the samples of a batch, if the pass is to show whether they stay apart.
        straight_through: steps in an autograd `Function`, which has a gradient of its own.
        read_by_python: as in `Tape`.
        follows_decisions: masks, indices and ids are varying values, and not constants.
        lookups: runs the operations that read an integer input, if there is one.
    """

    def __init__(
        self,
        rule: str | None,
        hold: Container[str] = (),
        differentiable: bool = False,
        scribe: Scribe | None = None,
    ) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.memory, self.scribe = Memory(self.calls, differentiable, scribe), scribe
        self.branched = self.crosses_devices = False
        self.samples: Samples | None = None
        self.straight_through: set[Call] = set()
        self.read_by_python: set[Value] = set()
        self.error: KnowmatError | None = None
        self.failure: str | None = None
        self.literals = 0
        self.lookups: Lookups | None = None
        self._rule, self._tangent = rule, rule == "tangent"
        self.follows_decisions = rule == "secant"
        self.differentiable = differentiable
        self._hold, self._room = hold, Room(rule)
        self._paused = False
        self._spelling: list[str] = []
        self._froze: set[Call] = set()  # The calls whose spelling froze a value.

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def varies(self, tensor: Tensor) -> bool:
        """Whether it holds real numbers that follow the input, and not mere decisions."""
        with self.paused():
            if not self.memory.varies(tensor):
                return False
            value = self.memory.read(tensor, hold=False)
            return value.varying and value.dtype.is_floating_point and not value.decided

    def follow_integers(self, ids: Tensor, stand_in: Tensor) -> None:
        """Make an integer input a value that its stand-in gives."""
        with pytorch.without_modes():
            call = Call("integers", {"self": self.memory.read(stand_in, hold=False)}, None)
            call.outputs.append(Value(tuple(ids.shape), ids.dtype, True, call=call))
            self.calls.append(call)
            self.memory.meet(ids)
            self.memory.write(ids, call.outputs[0])
            self.memory.read(ids, hold=True)

    def depends(self, tensor: Tensor) -> bool:
        return self.memory.varies(tensor) or self.memory.is_decided(tensor)

    def python_reads(self, tensor: Tensor, read: Callable[[Tensor], Any] | None = None) -> None:
        """What runs next may follow these numbers, or `read` of them, through no operation."""
        if self.follows_decisions:
            self.read_by_python.update(self.memory.values_in(tensor))
        if self.scribe is not None:
            self.scribe.require(tensor, read)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with pytorch.without_function_modes():
            if self._paused:
                return self._run(op, args, kwargs or {})
            try:
                return self._dispatch(op, args, kwargs or {})
            except KnowmatError as error:
                self.error = self.error or error
                raise
            except Exception as error:
                self.failure = str(error)
                raise

    def _run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return op(*args, **kwargs) if self.scribe is None else self.scribe.run(op, args, kwargs)

    def _dispatch(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not isinstance(op, Op):
            raise rules.refusal(Place.here(op.name()))
        if pytorch.is_composite(op):
            with self:
                return pytorch.run_composite(op, *args, **kwargs)
        signature, memory = signature_of(op), self.memory
        name = signature.name
        if signature.is_view:
            self.literals += name == "lift_fresh"
            memory.meet(args[0], name)
            views = self._run(op, args, kwargs)
            memory.note_views(args[0], views)
            return views
        named = signature.defaults | dict(zip(signature.names, args, strict=False)) | kwargs
        tensors = leaves(named.values(), Tensor)
        for tensor in tensors:
            memory.meet(tensor, name)
        if signature.reshapes_itself:
            memory.before_rebinding(tensors[0])
            views = self._run(op, args, kwargs)
            memory.note_views(tensors[0], views)
            return views
        if signature.may_train and (error := training_error(op, name, named)):
            raise error
        if self.lookups is not None and self.lookups.follows(tensors):
            return self._through_lookups(self.lookups, op, name, named)

        written = leaves([named[n] for n in signature.written], Tensor) if signature.written else []
        for unread in signature.outs:
            del named[unread]
        if name in IGNORE_SELF:
            named["self"] = None
        reads_all = not signature.outs and name not in IGNORE_SELF
        read = tensors if reads_all else leaves(named.values(), Tensor)
        memory.unseen.reading(name, tensors, named.values())
        varies = any(map(memory.varies, read))
        decided = varies or any(map(memory.is_decided, read))
        call = spelled = None
        twins: list[Any] = []
        if varies:
            self._room.before(name, named)
            if name == "_local_scalar_dense" and self.varies(read[0]):
                raise escape_error("item")
            call = Call(name, {}, Place.here(name), signature.function, None, signature.pointwise)
            twins = self._spell(op, call, named, args, kwargs)
            spelled = [self._copy_of(twin, call) for twin in twins]
            if self._tangent and name in rules.STEPS and pytorch.is_in_autograd_function():
                self.straight_through.add(call)
            hold = name in self._hold or (
                not spelled and rules.reads_values(name, named, memory.varies)
            )
            if self.follows_decisions:
                hold = hold or rules.is_masked(name) or any(map(self._is_decision, read))
            call.take(substituted(named, Tensor, partial(memory.read, hold=hold)))
            call = call if call.varying else None

        for tensor in written:
            memory.before_write(tensor)
        result = self._run(op, args, kwargs)

        returned = leaves(result, Tensor)
        if decided:
            self.branched |= not (returned or written)
            if self.follows_decisions and not (returned or written):
                self.read_by_python.update(*map(memory.values_in, read))
            is_ragged = signature.has_dynamic_shape and self._shapes_by_decision(named)
            self.branched |= is_ragged
            if call is not None:
                call.is_ragged = is_ragged
        keys = {pytorch.storage_key(tensor) for tensor in tensors} - {None}
        fresh = [tensor for tensor in returned if pytorch.storage_key(tensor) not in keys]
        if returned and "::" not in name:
            # Some kernels declare their scratch space and statistics as written.
            written = [tensor for tensor in written if any(tensor is r for r in returned)]
        self._note_results(signature, named, twins, fresh, written, call is not None)
        if call is not None:
            if name in ("_to_copy", "copy"):
                self.crosses_devices |= returned[0].device != read[0].device
            rules.note_complex(call, named, read, fresh + written)
        # An output that shares an argument's memory without writing to it is a view.
        for slot, tensor in enumerate(map(stored_pairs, fresh + written)):
            value = Value(tuple(tensor.shape), tensor.dtype, False, decided)
            if call is not None:
                self._note(call, value, tensor, spelled[slot : slot + 1] if spelled else [])
            memory.write(tensor, value)
            if call is not None and (hold or self._is_decision(tensor)):
                memory.read(tensor, hold=True)
        if call is not None and call.outputs:
            if rules.is_masked(name) and not self.follows_decisions:
                call.args["on"] = result > 0
                if self.scribe is not None:
                    self.scribe.hold_mask(call, result)
            self.calls.append(call)
            self._room.after(call, (fresh + written)[0])
        return result

    def _note_results(
        self,
        signature: Signature,
        named: dict[str, Any],
        twins: list[Any],
        fresh: list[Tensor],
        written: list[Tensor],
        varies: bool,
    ) -> None:
        """Tell those who look for unseen writes and for mixed samples."""
        unseen, samples = self.memory.unseen, self.samples
        for tensor in written:
            unseen.wrote(tensor, signature.name, varies)
        if not varies:
            for tensor in fresh:
                unseen.made(tensor, signature.name, is_copy=named.get("self") is not None)
        if samples is not None and twins:
            samples.follow_twins(twins, fresh + written)
        elif samples is not None and not samples.mixed:
            samples.follow(signature.name, signature.pointwise, named, fresh + written)

    def _through_lookups(self, lookups: Lookups, op: Op, name: str, named: dict[str, Any]) -> Any:
        self.lookups = None
        try:
            with self:
                return lookups.run(op, name, named)
        finally:
            self.lookups = lookups

    def _shapes_by_decision(self, named: dict[str, Any]) -> bool:
        """Whether the input sets the result's shape, as a mask does that trims padding."""
        tensors = leaves(list(named.values()), Tensor)
        if "indices" in named:
            tensors = [t for t in tensors[1:] if t.dtype in (torch.bool, torch.uint8)]
        return any(map(self.depends, tensors))

    def _note(self, call: Call, value: Value, tensor: Tensor, spelled: list[Call | None]) -> None:
        """Make `value` an output of `call`, or a copy of its spelled-out twin."""
        if tensor.is_quantized or pytorch.storage_key(tensor) is None:
            raise UnsupportedOperation(
                f"{call.place} turns input-dependent numbers into a quantised, sparse or nested "
                "tensor. Use the model's ordinary floating-point form."
            )
        if spelled and spelled[0] is not None:
            call = spelled[0]
            self.calls.append(call)
        call.outputs.append(value)
        is_real = tensor.is_floating_point()
        if tensor.numel() and (is_real or self.follows_decisions):
            value.varying, value.call = True, call
            value.decided = self.follows_decisions and all(
                v.decided
                or (v.dtype.is_floating_point and not is_real)
                or tensor.dtype == torch.bool
                for v in call.varying
            )

    def _is_decision(self, tensor: Tensor) -> bool:
        is_real = tensor.is_floating_point() or tensor.is_complex()
        return self.follows_decisions and not is_real and self.memory.varies(tensor)

    def _spell(
        self, op: Op, call: Call, named: dict[str, Any], args: Any, kwargs: dict[str, Any]
    ) -> list[Any]:
        """Record a fused or user-defined operation in simpler ones, beside the real call.

        The model goes on with the real outputs, so the self-check also tests the spelling.
        Returns the twin of each output, or nothing if there is no spelling.
        """
        if call.name in self._spelling or not (custom_rules or rules.may_be_spelled(call.name)):
            return []

        def freeze(tensor: Tensor) -> Tensor:
            with pytorch.without_function_modes(), self.paused():
                if self._tangent or self.follows_decisions or not self.varies(tensor):
                    return tensor
                self._froze.add(call)
                copy = tensor.clone()
                if self.samples is not None:
                    self.samples.follow_twins([tensor], [copy])
                pairs = stored_pairs(copy)
                self.memory.write(pairs, Value(tuple(pairs.shape), pairs.dtype, False, True))
            return copy

        def users(rule: Callable[..., Any]) -> Any:
            with pytorch.with_function_modes(), Guard(self):
                return rule(freeze, *args, **kwargs)

        spell: Callable[[], Any]
        if custom := custom_rules.get(pytorch.schema(op).name):
            spell = partial(users, custom)
        elif not self.differentiable and rules.stays_fused(
            call.name, named, self.memory.varies, self._rule
        ):
            call.stays_fused = True
            return []
        elif spelling := rules.spelling(call, named, self.memory.varies):
            spell = partial(spelling, named)
        else:
            return []
        self._spelling.append(call.name)
        try:
            with pytorch.with_autograd(self.differentiable), self:
                outputs = spell()
        finally:
            self._spelling.pop()
        if outputs is None:
            return []
        return list(outputs) if isinstance(outputs, list | tuple) else [outputs]

    def _copy_of(self, twin: Any, call: Call) -> Call | None:
        """A call that takes its value from the twin of one of the outputs of `call`."""
        if not isinstance(twin, Tensor):
            return None
        self.memory.meet(twin)
        value = self.memory.read(twin, hold=self._is_decision(twin))
        bias = None if value.varying else value.tensor.clone()
        frozen = Frozen([(value, [])] if value.varying else [], bias, curved=call in self._froze)
        copy = Call("twin", {"self": value}, call.place, frozen=frozen)
        if bias is not None and self.scribe is not None:
            self.scribe.hold_bias(copy, twin)
        return copy
