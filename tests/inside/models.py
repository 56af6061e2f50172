"""Small models with the features that looking inside has to get right, and autograd's answers."""

from collections import Counter

import torch
import torch.nn.functional as F
from torch import nn

from tests.support import randomised


class Block(nn.Module):
    """In-place layers, and one ReLU that is called twice."""

    def __init__(self, width):
        super().__init__()
        self.conv1, self.conv2 = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))
        self.norm, self.relu = nn.BatchNorm2d(width), nn.ReLU(inplace=True)

    def forward(self, x):
        out = self.conv2(self.relu(self.norm(self.conv1(x))))
        out += x
        return self.relu(out)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.ReLU(), nn.MaxPool2d(2))
        self.blocks = nn.Sequential(Block(4), Block(4))
        self.pool, self.flatten, self.fc = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 5)

    def forward(self, x):
        return self.fc(self.flatten(self.pool(self.blocks(self.stem(x)))))


class Attention(nn.Module):
    def __init__(self, width, heads, spelling):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
        self.heads, self.spelling = heads, spelling

    def forward(self, *, hidden):
        q, k, v = (
            layer(hidden).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for layer in (self.q, self.k, self.v)
        )
        scores = q @ k.mT * q.shape[-1] ** -0.5
        if self.spelling == "fused":
            mixed = F.scaled_dot_product_attention(q, k, v)
        elif self.spelling == "transposed":
            mixed = (v.mT @ scores.softmax(-1).mT).mT
        elif self.spelling == "exp":
            raised = (scores - scores.amax(-1, keepdim=True)).exp()
            mixed = raised / raised.sum(-1, keepdim=True) @ v
        else:
            mixed = scores.softmax(-1) @ v
        return self.out(mixed.transpose(1, 2).flatten(2)), scores


class Layer(nn.Module):
    def __init__(self, width, spelling):
        super().__init__()
        self.norm, self.attn = nn.LayerNorm(width), Attention(width, 3, spelling)
        self.mlp = nn.Sequential(nn.Linear(width, 8), nn.GELU(), nn.Linear(8, width), nn.Dropout())

    def forward(self, h):
        h = h + self.attn(hidden=self.norm(h))[0]
        return h + self.mlp(h)


class Transformer(nn.Module):
    """On (1, tokens, 6). It reads the last token."""

    def __init__(self, spelling="fused"):
        super().__init__()
        self.positions = nn.Embedding(16, 6)
        self.h = nn.ModuleList(Layer(6, spelling) for _ in range(2))
        self.head = nn.Linear(6, 5)

    def forward(self, x):
        h = x + self.positions(torch.arange(x.shape[1]))
        for layer in self.h:
            h = layer(h)
        return self.head(h)[:, -1]


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def _filled(x):
    out = x.new_ones(1, 3, 4)
    out[:, 0], out[:, 2] = x[:, 1].tanh(), x[:, 0]
    return out


class Views(nn.Module):
    """Modules that return a view or a copy of a tensor which is also read past them."""

    def __init__(self):
        super().__init__()
        self.first, self.flat, self.last = nn.Linear(4, 4), nn.Flatten(), nn.Linear(12, 5)
        self.token, self.copy = Apply(lambda x: x[:, 1]), Apply(torch.clone)
        self.half_of, self.filled = Apply(lambda x: x.sin()[..., :2]), Apply(_filled)

    def forward(self, x):
        h = self.first(x)
        flat = self.flat(h).view(1, 3, 4).flip(1) + self.token(h)[:, None, 1:2].square()
        rest = self.copy(h).tanh() + self.half_of(h).sum() + self.filled(h).mT.cos().mT
        return self.last((flat + rest + h).flatten(1))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.cell, self.head = nn.LSTM(3, 4), nn.GRUCell(4, 4), nn.Linear(4, 5)

    def forward(self, x):
        state = None
        for step in self.lstm(x.transpose(0, 1))[0]:
            state = self.cell(step, state)
        return self.head(state)


CASES = {
    "residual": (Residual, (3, 16, 12)),
    "transformer": (Transformer, (7, 6)),
    "views": (Views, (3, 4)),
    "recurrent": (Recurrent, (4, 3)),
}


def case(name):
    build, shape = CASES[name]
    return randomised(build(), shape).double(), torch.randn(1, *shape, dtype=torch.float64)


def by_autograd(model, x):
    """For each call's output: its activations, and each logit's gradient there, (C, *shape)."""
    outputs, calls = {}, Counter()

    def keep(name):
        def hook(module, arguments, output):
            calls[name] += 1
            tensor = output[0] if isinstance(output, tuple) else output
            if tensor.grad_fn is not None and name != "positions":
                key = name if calls[name] == 1 else f"{name}#{calls[name]}"
                # The edge still names this version of the tensor after an in-place write.
                outputs[key] = (
                    tensor.detach().clone(),
                    torch.autograd.graph.get_gradient_edge(tensor),
                )

        return hook

    hooks = [m.register_forward_hook(keep(n)) for n, m in model.named_modules() if n]
    logits = model(x.clone().requires_grad_()).flatten()
    for hook in hooks:
        hook.remove()
    edges = [edge for _, edge in outputs.values()]
    rows = [torch.autograd.grad(y, edges, retain_graph=True, allow_unused=True) for y in logits]
    return {
        name: (value, torch.stack([0 * value if row[n] is None else row[n] for row in rows]))
        for n, (name, (value, _)) in enumerate(outputs.items())
    }


def language_model(kind, **options):
    """A tiny one from transformers, in float64, with a vocabulary of 40."""
    import transformers

    sizes = {"vocab_size": 40, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
    own = {
        "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 3},
        "llama": {"intermediate_size": 16},
    }
    ids = {"bos_token_id": 1, "eos_token_id": 1}
    config = transformers.AutoConfig.for_model(kind, **sizes | ids | own.get(kind, {}) | options)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    return randomised(model).double()


def by_hook(model, name, run):
    """A module's output in `run()`, and each result's gradient in what a hook puts in its place."""
    seen = []

    def hook(module, arguments, output):
        tensor = output[0] if isinstance(output, tuple) else output
        seen.append(
            (tensor.detach().clone(), torch.zeros(tensor.shape).to(tensor).requires_grad_())
        )
        moved = tensor + seen[-1][1]
        return (moved, *output[1:]) if isinstance(output, tuple) else moved

    with model.get_submodule(name).register_forward_hook(hook):
        results = run().flatten()
    value, change = seen[0]
    options = {"retain_graph": True, "materialize_grads": True}
    return value, torch.stack([torch.autograd.grad(y, change, **options)[0] for y in results])
