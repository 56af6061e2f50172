"""`PreparedModel`: what `prepare` returns."""

from typing import Any, NoReturn

from torch import Tensor

from knowmat.core import pytorch
from knowmat.core.errors import InvalidInput, UnsupportedOperation, warn
from knowmat.core.outputs import Model
from knowmat.core.referred import referred
from knowmat.trace.replay.original import Original, changed_error, output_of
from knowmat.trace.replay.replay import Replay
from knowmat.trace.replay.replayer import Kind, Replayer
from knowmat.trace.tape import Tape


class PreparedModel(Replayer):
    """A model as it was when it was prepared. Made by `prepare`.

    Calling it runs the model itself, unless that has changed.
    """

    def __init__(self, model: Model) -> None:
        super().__init__(model, Original(referred(model, in_containers=True)))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with pytorch.without_modes():
            if not self._original.looks_the_same():
                raise changed_error()
        return self.model(*args, **kwargs)

    def __deepcopy__(self, memo: object) -> "PreparedModel":
        return self

    def __reduce__(self) -> NoReturn:
        raise InvalidInput("A prepared model cannot be pickled. Pickle the model itself.")

    def __repr__(self) -> str:
        count = sum(len(kind.replays) for kind in self._kinds.values())
        return f"<Prepared {type(self.model).__name__}, {count} recorded>"

    def unchanged(self) -> Model:
        if self.has_failed:
            raise UnsupportedOperation(
                "The model has given another output than the operations that it ran before. So it "
                "follows something that cannot be recorded, such as a counter or a compiled "
                "kernel, and earlier results of this prepared model may be wrong. Pass the model "
                "itself."
            )
        if self._original.has_changed():
            raise changed_error()
        return self.model

    def confirm(self) -> None:
        """Compare each replay with the model now, at an input that is made up from its example."""
        for replay in (replay for kind in self._kinds.values() for replay in kind.replays):
            function, x = replay.other_input()
            if (held := replay.run(function, x)) is not None:
                del held[1:]  # The model's own pass needs that memory.
                output = output_of(function, x)
                replay.is_confirmed = output is not None and replay.agrees(held, output)

    def _may_add(self, kind: Kind) -> bool:
        return True

    def _obstacle_in(self, tape: Tape, x: Tensor) -> None:
        return None

    def _outlives_change(self, kind: Kind, replay: Replay) -> bool:
        return replay.is_confirmed

    def _give_up(self, kind: Kind, obstacle: str) -> None:
        super()._give_up(kind, obstacle)
        if not self.has_failed:
            warn(
                f"Preparing cannot make this model faster, since {obstacle}. Each input is "
                "recorded anew, so pass the model itself."
            )
