"""What symmetries know about operations. One that is not named here pins its neurons."""

import re
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F

from knowmat.symmetry._record import Activation, Step, Weight


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


DROPOUT = _names(
    "dropout dropout1d dropout2d dropout3d alpha_dropout feature_dropout feature_alpha_dropout"
)
COPIES = DROPOUT | _names(
    "contiguous clone detach data to type type_as float double half cpu folded_norm"
)
RESHAPES = _names("view reshape")
REORDERS = _names(
    "cat concat concatenate flatten squeeze unsqueeze permute transpose t T mT movedim"
)
MOVES = RESHAPES | REORDERS | _names(
    "getitem slice select narrow chunk split split_with_sizes unbind stack unflatten expand "
    "repeat flip roll swapaxes channel_shuffle pixel_shuffle pixel_unshuffle"
)  # fmt: skip
"""Each entry of the result is a copy of one entry of an operand."""

SUMS = _names("add sub rsub subtract copy")  # `a.copy_(b)` is 0·a + b.
PRODUCTS = _names("mul multiply")
QUOTIENTS = _names("div divide true_divide truediv")
ELEMENTWISE = SUMS | PRODUCTS | QUOTIENTS | _names(
    "relu leaky_relu abs neg relu6 hardtanh elu selu celu gelu silu mish hardswish hardsigmoid "
    "sigmoid logsigmoid log_sigmoid tanh softplus softsign softshrink hardshrink tanhshrink "
    "threshold clamp clip clamp_min clamp_max exp expm1 log log1p sqrt rsqrt square pow rpow erf "
    "sin cos atan sign reciprocal rdiv maximum minimum where gt ge lt le"
)  # fmt: skip


@dataclass(frozen=True)
class Layer:
    """A convolution or a linear layer. `axis` is the channel axis of its input and output."""

    weight: Any
    bias: Any
    input: Activation
    axis: int
    out_axis: int = 0
    groups: int = 1

    @property
    def is_stored(self) -> bool:
        """Whether weight and bias are the model's own tensors, not computed in `forward`."""
        if not isinstance(self.weight, Weight) or (self.weight.is_view and self.groups > 1):
            return False
        return self.bias is None or (isinstance(self.bias, Weight) and len(self.bias.shape) == 1)


@dataclass(frozen=True)
class Norm:
    """A normalisation with one γ and β a channel. With `mean`, a batch norm's fixed statistics."""

    input: Activation
    axis: int
    weight: Weight | None
    bias: Weight | None
    groups: int = 1
    mean: Weight | None = None
    variance: Weight | None = None
    eps: float = 0.0
    from_batch: bool = False
    """Whether this pass uses the batch's own statistics, and updates the fixed ones."""

    @property
    def tensors(self) -> list[Weight]:
        return [t for t in (self.weight, self.bias, self.mean, self.variance) if t is not None]


@dataclass(frozen=True)
class Window:
    """An operation that mixes entries along `axes` only, and treats the other axes alike."""

    axes: tuple[int, ...]
    degree: str
    """"linear", "positive" (it commutes with positive factors) or "other"."""


def layer_of(step: Step) -> Layer | None:
    layer = None
    weight, bias = step.arg(1, "weight"), step.arg(2, "bias")
    if match := re.fullmatch(r"conv(_transpose)?([123])d", step.name):
        axis, groups = -1 - int(match[2]), step.arg(6, "groups", 1)
        layer = Layer(weight, bias, step.input, axis, out_axis=1 if match[1] else 0, groups=groups)
    elif step.name == "linear":
        layer = Layer(weight, bias, step.input, -1)
    elif step.name in ("matmul", "mm"):
        layer = Layer(step.arg(1, "other"), None, step.input, -1, out_axis=1)
    elif step.name == "addmm":
        layer = Layer(step.arg(2, "mat2"), step.input, step.arg(1, "mat1"), -1, out_axis=1)
    if layer is None or step.operands() != [layer.input] or layer.weight is None:
        return None
    return layer if len(layer.weight.shape) == 1 - layer.axis else None


def norm_of(step: Step) -> Norm | None:
    x = step.input
    if step.operands() != [x]:
        return None
    channels = 1 - len(x.shape)
    if step.name == "batch_norm":
        got = batch_norm_arguments(step.function, step.args, step.kwargs)
        statistics = got["running_mean"], got["running_var"], got["eps"], got["training"]
        if got["running_mean"] is None:
            return None
        norm = Norm(x, channels, got["weight"], got["bias"], 1, *statistics)
    elif step.name == "group_norm":
        groups = step.arg(1, "num_groups")
        norm = Norm(x, channels, step.arg(2, "weight"), step.arg(3, "bias"), groups)
    elif step.name in ("layer_norm", "rms_norm") and len(step.arg(1, "normalized_shape")) == 1:
        bias = step.arg(3, "bias") if step.name == "layer_norm" else None
        norm = Norm(x, -1, step.arg(2, "weight"), bias)
    else:
        return None
    return norm if all(isinstance(t, Weight) for t in norm.tensors) else None


def batch_norm_arguments(function: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The keywords of `F.batch_norm`, from a call to it or to the operator under it."""
    tensors = ["weight", "bias", "running_mean", "running_var"]
    if function is F.batch_norm:
        tensors = tensors[2:] + tensors[:2]
    options = {"training": False, "momentum": 0.1, "eps": 1e-5}
    defaults = dict.fromkeys(["input", *tensors]) | options
    given = dict(zip(defaults, args, strict=False)) | kwargs
    return {name: given.get(name, default) for name, default in defaults.items()}


def window_of(step: Step) -> Window | None:
    if step.operands() != [step.input]:
        return None
    ndim = len(step.input.shape)
    if match := re.fullmatch(r"(?:adaptive_)?(avg|max)_pool([123])d(_with_indices)?", step.name):
        return Window(_last(int(match[2])), "linear" if match[1] == "avg" else "positive")
    if step.name == "interpolate" or step.name.startswith("upsample_"):
        return Window(_last(ndim - 2), "linear")
    if step.name == "pad":
        degree = "other" if step.arg(3, "value") else "linear"
        return Window(_last(len(step.arg(1, "pad")) // 2), degree)
    if step.name in ("mean", "sum", "amax", "amin", "max", "min"):
        dim = step.arg(1, "dim", step.kwargs.get("axis"))
        dims = [dim] if isinstance(dim, int) else dim
        if isinstance(dims, list | tuple) and dims and ndim:
            degree = "linear" if step.name in ("mean", "sum") else "positive"
            return Window(tuple(d % ndim - ndim for d in dims), degree)
    return None


def is_rectifier(step: Step) -> bool:
    """Whether this is an activation with f(τz) = τ·f(z) for every τ > 0."""
    if step.name in ("clamp", "clip", "clamp_min", "clamp_max"):
        bounds = [*step.args[1:], *step.kwargs.values()]
        return all(b is None or (isinstance(b, int | float) and b == 0) for b in bounds)
    return step.name in ("relu", "leaky_relu", "prelu", "abs")


def is_training(step: Step) -> bool:
    if step.name in DROPOUT:
        return bool(step.arg(1, "p", 0.5) and step.arg(2, "training", step.kwargs.get("train")))
    if step.name == "folded_norm":
        return step.arg(2, "training")
    return step.name == "batch_norm" and bool(step.arg(5, "training", False))


def _last(count: int) -> tuple[int, ...]:
    return tuple(range(-count, 0))
