"""Attacks from the torchattacks package, where it is installed."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from knowmat.core.errors import InvalidInput, KnowmatError
from knowmat.core.interrupts import leaves_as_found
from knowmat.core.outputs import Model


class TorchAttack:
    """The class of this name in torchattacks, with these options: `TorchAttack("FAB", steps=20)`.

    Give it to `run`, which makes up for what torchattacks does silently: `run` refuses input
    outside [0, 1] in place of clamping it, restores the global generators and `.grad`, and asks
    the model whether each sample was fooled, since a failure comes back as the clean input.
    """

    def __init__(self, name: str, /, **options: Any) -> None:
        self.name, self.options = name, options
        try:
            inspect.signature(self._class()).bind(None, **options)
        except TypeError as error:
            raise InvalidInput(
                f"torchattacks.{name} {error}. Its options are {', '.join(self._parameters())}."
            ) from None

    @leaves_as_found
    def __call__(self, model: Model, pixels: Tensor, labels: Tensor) -> Tensor:
        options, parameters = dict(self.options), self._parameters()
        if "seed" in parameters:
            # These reseed the global generator, by default with 0 whatever the caller's seed.
            options.setdefault("seed", int(torch.randint(2**31, ())))
        if "n_classes" in parameters and "n_classes" not in options:
            with torch.no_grad():
                options["n_classes"] = min(10, model(pixels[:1]).shape[1])
        # EAD's first step writes into its own copy of the images, which can leave it off the box.
        return self._class()(_Wrapper(model, pixels), **options)(pixels, labels).clamp(0, 1)

    def __repr__(self) -> str:
        options = "".join(f", {key}={value!r}" for key, value in sorted(self.options.items()))
        return f"TorchAttack({self.name!r}{options})"

    def _class(self) -> Any:
        try:
            import torchattacks as package
        except ImportError as error:
            raise KnowmatError(
                f"The attack {self.name} comes from torchattacks, which cannot be imported "
                f"({error}). Run `pip install --no-deps torchattacks`; its own pins would break "
                "huggingface_hub."
            ) from error
        found = getattr(package, self.name, None)
        if not (isinstance(found, type) and issubclass(found, package.attack.Attack)):
            raise InvalidInput(
                f"torchattacks has no attack {self.name!r}. Spell it as its class, such as 'FAB'."
            )
        return found

    def _parameters(self) -> list[str]:
        return list(inspect.signature(self._class()).parameters)[1:]


class _Wrapper(nn.Module):
    """Hides the model, whose training flags torchattacks would set, and names its device."""

    def __init__(self, model: Model, like: Tensor) -> None:
        super().__init__()
        self.anchor = nn.Parameter(like.new_zeros(()), requires_grad=False)
        self.call = lambda pixels: model(pixels)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.call(pixels)
