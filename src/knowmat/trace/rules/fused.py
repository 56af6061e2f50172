"""Fused operations, spelled out. Each function takes the operation's arguments by name.

The recorder runs the spelling beside the real operation. An output with no spelling is None.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Arguments = dict[str, Any]
Spelling = Callable[[Arguments], Any]

SPELLINGS: dict[str, Spelling] = {}
ATTENTIONS = {
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
    "_scaled_dot_product_fused_attention_overrideable",
    "_scaled_dot_product_attention_math_for_mps",
}


def spells(names: str) -> Callable[[Spelling], Spelling]:
    def register(spelling: Spelling) -> Spelling:
        SPELLINGS.update(dict.fromkeys(names.split(), spelling))
        return spelling

    return register


def _wide(tensor: Tensor) -> Tensor:
    """Fused kernels keep their intermediate results in at least float32."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def _weights(query: Tensor, key: Tensor, scale: float | None, mask: Tensor | None) -> Tensor:
    scores = _wide(query) @ _wide(key).mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if mask is not None:
        boolean = mask.dtype == torch.bool
        scores = scores.masked_fill(mask, -torch.inf) if boolean else scores + mask
    # Like the fused kernels, this gives zeros where a query may see no key.
    return torch.ops.aten._safe_softmax(scores, -1)


@spells(" ".join(ATTENTIONS))
def _attention(args: Arguments) -> Tensor:
    return attention_weights(args) @ _wide(_for_each_head(args["value"], args["query"]))


def _for_each_head(shared: Tensor, query: Tensor) -> Tensor:
    copies = query.shape[-3] // shared.shape[-3]
    return shared.repeat_interleave(copies, -3) if copies > 1 else shared


def attention_weights(args: Arguments) -> Tensor:
    query, key = args["query"], _for_each_head(args["key"], args["query"])
    mask = args.get("attn_mask", args.get("attn_bias"))
    if mask is not None and mask.dtype == torch.bool:
        mask = ~mask
    if args["is_causal"]:
        shape = query.shape[-2], key.shape[-2]
        future = torch.ones(shape, dtype=torch.bool, device=query.device).triu(1)
        mask = future if mask is None else mask.masked_fill(future, -torch.inf)
    return _weights(query, key, args["scale"], mask)


@spells("_native_multi_head_attention")
def _multi_head(args: Arguments) -> tuple[Tensor, Tensor]:
    inputs = args["query"], args["key"], args["value"]
    layers = zip(inputs, args["qkv_weight"].chunk(3), args["qkv_bias"].chunk(3), strict=True)
    query, key, value = (
        F.linear(*layer).unflatten(-1, (args["num_head"], -1)).transpose(1, 2) for layer in layers
    )
    mask = None if args["mask"] is None else args["mask"].bool()
    if mask is not None and args["mask_type"] == 1:
        mask = mask[:, None, None]
    weights = _weights(query, key, None, mask)
    mixed = (weights @ _wide(value)).to(value.dtype).transpose(1, 2).flatten(2)
    out = F.linear(mixed, args["proj_weight"], args["proj_bias"])
    return out, weights.mean(1) if args["average_attn_weights"] else weights


@spells("_transformer_encoder_layer_fwd")
def _encoder_layer(args: Arguments) -> Tensor:
    def attend(h: Tensor) -> Tensor:
        more = {"num_head": args["num_heads"], "average_attn_weights": False}
        return _multi_head(args | more | {"query": h, "key": h, "value": h})[0]

    def feed(h: Tensor) -> Tensor:
        h = F.linear(h, args["ffn_weight_1"], args["ffn_bias_1"])
        h = F.gelu(h) if args["use_gelu"] else F.relu(h)
        return F.linear(h, args["ffn_weight_2"], args["ffn_bias_2"])

    h = args["src"]
    for number, block in ((1, attend), (2, feed)):
        norm = h.shape[-1:], args[f"norm_weight_{number}"], args[f"norm_bias_{number}"], args["eps"]
        if args["norm_first"]:
            h = h + block(F.layer_norm(h, *norm))
        else:
            h = F.layer_norm(h + block(h), *norm)
    return h


def _lstm_step(gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    write, forget, new, read = gates.chunk(4, -1)
    cell = forget.sigmoid() * cell + write.sigmoid() * new.tanh()
    return read.sigmoid() * cell.tanh(), cell


@spells("mkldnn_rnn_layer")
def _lstm_layer(args: Arguments) -> tuple[Tensor, Tensor, Tensor]:
    """One direction of one LSTM layer. The sequence always arrives time first."""
    biases = (args["weight2"], args["weight3"]) if args["has_biases"] else (None, None)
    steps = F.linear(args["input"], args["weight0"], biases[0]).unbind()
    hidden, cell, outputs = args["hx_"], args["cx_"], []
    for step in reversed(steps) if args["reverse"] else steps:
        hidden, cell = _lstm_step(step + F.linear(hidden, args["weight1"], biases[1]), cell)
        outputs.append(hidden)
    return torch.stack(outputs[::-1] if args["reverse"] else outputs), hidden, cell


@spells("_lstm_mps")
def _lstm(args: Arguments) -> tuple[Tensor, Tensor, Tensor]:
    """All layers and directions at once, as Apple's GPUs run them."""
    sequence = args["input"].transpose(0, 1) if args["batch_first"] else args["input"]
    directions, each = 1 + args["bidirectional"], 4 if args["has_biases"] else 2
    ends = []
    for layer in range(args["num_layers"]):
        for number in range(layer * directions, (layer + 1) * directions):
            own = args["params"][number * each : (number + 1) * each]
            given = {f"weight{place}": weight for place, weight in enumerate(own)}
            given |= {"hx_": args["hx"][0][number], "cx_": args["hx"][1][number]}
            ends.append(
                _lstm_layer(args | given | {"input": sequence, "reverse": number % directions})
            )
        sequence = torch.cat([out for out, _, _ in ends[-directions:]], -1)
    hidden, cell = (torch.stack([end[part] for end in ends]) for part in (1, 2))
    return sequence.transpose(0, 1) if args["batch_first"] else sequence, hidden, cell


def _biased_gates(args: Arguments) -> list[Tensor]:
    pairs = ((args[f"{part}_gates"], args[f"{part}_bias"]) for part in ("input", "hidden"))
    return [gates if bias is None else gates + bias for gates, bias in pairs]


@spells("_thnn_fused_lstm_cell")
def _lstm_cell(args: Arguments) -> tuple[Tensor, Tensor]:
    return _lstm_step(torch.add(*_biased_gates(args)), args["cx"])


@spells("_thnn_fused_gru_cell")
def _gru_cell(args: Arguments) -> Tensor:
    given, hidden = (gates.chunk(3, -1) for gates in _biased_gates(args))
    reset, keep = (given[0] + hidden[0]).sigmoid(), (given[1] + hidden[1]).sigmoid()
    new = (given[2] + reset * hidden[2]).tanh()
    return new + keep * (args["hx"] - new)


@spells("_fused_rms_norm")
def _rms_norm(args: Arguments) -> Tensor:
    z = _wide(args["input"])
    eps = torch.finfo(z.dtype).eps if args["eps"] is None else args["eps"]
    axes = list(range(-len(args["normalized_shape"]), 0))
    z = z * (z.square().mean(axes, keepdim=True) + eps).rsqrt()
    return z if args["weight"] is None else z * args["weight"]


@spells("glu")
def _glu(args: Arguments) -> Tensor:
    value, gate = args["self"].chunk(2, args["dim"])
    return value * gate.sigmoid()


@spells("addcmul")
def _add_product(args: Arguments) -> Tensor:
    return args["self"].add(args["tensor1"] * args["tensor2"], alpha=args["value"])


@spells("addcdiv")
def _add_quotient(args: Arguments) -> Tensor:
    return args["self"].add(args["tensor1"] / args["tensor2"], alpha=args["value"])


@spells("lerp")
def _lerp(args: Arguments) -> Tensor:
    return args["self"] + args["weight"] * (args["end"] - args["self"])


@spells("_addmm_activation")
def _linear_activation(args: Arguments) -> Tensor:
    z = torch.addmm(
        args["self"], args["mat1"], args["mat2"], beta=args["beta"], alpha=args["alpha"]
    )
    return F.gelu(z, approximate="tanh" if z.is_cuda else "none") if args["use_gelu"] else z.relu()


@spells("_trilinear")
def _trilinear(args: Arguments) -> Tensor:
    """What `nn.Bilinear` runs."""
    factors = []
    for number in "123":
        factor = args[f"i{number}"]
        for axis in sorted(args[f"expand{number}"]):
            factor = factor.unsqueeze(axis)
        factors.append(factor)
    return (factors[0] * factors[1] * factors[2]).sum(args["sumdim"])


@spells("_grouped_mm")
def _experts(args: Arguments) -> Tensor | None:
    """Consecutive groups of tokens, each through its own expert's weights."""
    tokens, weights = args["self"], args["mat2"]
    if (tokens.ndim, weights.ndim) != (2, 3) or args["bias"] is not None:
        return None
    *groups, rest = tokens.tensor_split(args["offs"].tolist())
    parts = [group @ weight for group, weight in zip(groups, weights, strict=True)]
    return torch.cat([*parts, rest.new_zeros(len(rest), weights.shape[-1])])


def log_add_exp(args: Arguments) -> Tensor:
    return torch.stack(torch.broadcast_tensors(args["self"], args["other"])).logsumexp(0)


@spells("scatter_add")
def _add_scattered(args: Arguments) -> Tensor | None:
    """Autograd needs a source that is no larger than the index."""
    index, source = args["index"], args["src"]
    if source.shape == index.shape or source.ndim != index.ndim:
        return None
    return args["self"].scatter_add(args["dim"], index, source[tuple(map(slice, index.shape))])


@spells("addr")
def _add_outer_product(args: Arguments) -> Tensor:
    return args["beta"] * args["self"] + args["alpha"] * args["vec1"].outer(args["vec2"])


@spells("addbmm")
def _add_summed_products(args: Arguments) -> Tensor:
    return args["beta"] * args["self"] + args["alpha"] * (args["batch1"] @ args["batch2"]).sum(0)


@spells("linalg_cross")
def _cross(args: Arguments) -> Tensor:
    a, b, axis = args["self"], args["other"], args["dim"]
    return a.roll(-1, axis) * b.roll(1, axis) - a.roll(1, axis) * b.roll(-1, axis)
