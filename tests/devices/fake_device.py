"""A stand-in for "mps" or "cuda" on a machine that has neither. Needs g++ and ninja.

`install("mps")` or `install("cuda")` comes before importing torch.

Tensors really have that device type and storages of their own, so views, autograd and dispatch
modes work. Every kernel is the CPU's. Mixed devices, CPU generators, .numpy() and (on "mps")
float64 raise. It knows nothing of the real kernels' numbers, layouts or missing operations,
and has no sparse tensors and no cuDNN RNN (knowmat switches that off).
"""

import ctypes
import os
import subprocess
import sys
import tempfile
import warnings
from importlib.util import find_spec
from pathlib import Path

BUILD = os.path.join(tempfile.gettempdir(), "knowmat-fake-device")
SHIM = Path(__file__).with_name("shim.cpp").read_text()

SOURCE = Path(__file__).with_name("kernels.cpp").read_text()


def install(kind):
    os.makedirs(BUILD, exist_ok=True)
    assert "torch" not in sys.modules, "install() comes before importing torch"
    home, shim = find_spec("torch").submodule_search_locations[0], f"{BUILD}/{kind}.so"
    if not os.path.exists(shim):
        command = (
            f"g++ -std=c++20 -w -shared -fPIC -DFAKE_{kind} -I{home}/include -xc++ - -o {shim}"
        )
        command += f" -L{home}/lib -lc10 -Wl,-rpath,{home}/lib"
        subprocess.run(command.split(), input=SHIM, text=True, check=True)
    ctypes.CDLL(shim, ctypes.RTLD_GLOBAL)
    import torch
    from torch.utils.cpp_extension import load_inline

    load_inline(
        "fake_device",
        SOURCE,
        is_python_module=False,
        no_implicit_headers=True,
        build_directory=BUILD,
        extra_cflags=["-O0", "-w"],
    )
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    names = [n for n in torch._C._dispatch_get_all_op_names() if n.startswith("aten::")]
    names = [
        n
        for n in names
        if "_foreach" in n
        or (has(n, "CPU") and (has(n, kind.upper()) or not has(n, "CompositeImplicitAutograd")))
    ]
    names += [
        "aten::copy_",
        "aten::convolution",
        "aten::_convolution",
        "aten::convolution_backward",
    ]
    with warnings.catch_warnings(action="ignore"):
        torch.ops.fake_device.install(kind == "mps", [n.removeprefix("aten::") for n in names])
        _own_operations(torch, kind)
    torch.autograd.set_multithreading_enabled(False)
    return torch.device(kind, 0)


def _own_operations(torch, kind):
    """The operations that arrive on this device in place of the CPU's, with the real schemas."""
    global _library
    _library, aten = torch.library.Library("aten", "IMPL"), torch.ops.aten

    def attend(q, k, v, mask, causal, scale):
        gqa = q.ndim > 2 and q.shape[-3] != k.shape[-3]
        if mask is not None and mask.dtype == torch.bool:
            mask = torch.zeros_like(mask, dtype=q.dtype).masked_fill(~mask, -torch.inf)
        return aten._scaled_dot_product_attention_math(
            q, k, v, mask, 0.0, causal, scale=scale, enable_gqa=gqa
        )

    if kind == "mps":

        def for_mps(
            q,
            k,
            v,
            attn_mask=None,
            dropout_p=0.0,
            is_causal=False,
            dropout_mask=None,
            *,
            scale=None,
            enable_gqa=False,
        ):
            return attend(q, k, v, attn_mask, is_causal, scale)

        def sdpa(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
            grad = torch.is_grad_enabled() and any(t.requires_grad for t in (q, k, v))
            op = for_mps if grad else aten._scaled_dot_product_attention_math_for_mps
            return op(q, k, v, attn_mask, dropout_p, is_causal, **options)[0]

        def lstm_mps(x, hx, params, *options):
            out = torch.lstm(x.cpu(), [h.cpu() for h in hx], [p.cpu() for p in params], *options)
            return *(t.to(x.device) for t in out), x.new_empty(1), x.new_empty(1), x.new_empty(1)

        _library.impl("_scaled_dot_product_attention_math_for_mps", for_mps, "MPS")
        _library.impl("scaled_dot_product_attention", sdpa, "AutogradMPS")
        _library.impl("_lstm_mps", lstm_mps, "MPS")
        _library.impl("lstm.input", lambda *args: aten._lstm_mps(*args)[:3], "AutogradMPS")
        return

    torch.cuda._lazy_init = torch.nn.RNNBase.flatten_parameters = lambda *_: None
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.accelerator.current_accelerator = lambda check_available=False: None
    clone = torch.UntypedStorage.clone  # For deepcopy, which would ask the real allocator.
    torch.UntypedStorage.clone = lambda s: (
        torch.empty(0, dtype=torch.uint8, device=s.device).set_(s).clone().untyped_storage()
        if s.is_cuda
        else clone(s)
    )
    torch.cuda.mem_get_info = lambda device=None: (2 << 30, 2 << 30)
    torch.cuda.memory_reserved = torch.cuda.memory_allocated = lambda device=None: 0

    def efficient(q, k, v, bias, log_sumexp, dropout_p=0.0, is_causal=False, *, scale=None):
        out = (
            attend(q, k, v, bias, is_causal, scale)[0].transpose(1, 2).contiguous().transpose(1, 2)
        )
        return out, q.new_empty(*q.shape[:2], 0), torch.tensor(0), torch.tensor(0)

    def sdpa(
        q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False
    ):
        grad = torch.is_grad_enabled() and any(t.requires_grad for t in (q, k, v))
        if grad or enable_gqa or q.ndim != 4 or q.dtype == torch.float64:
            return attend(q, k, v, attn_mask, is_causal, scale)[0]
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            attn_mask = torch.zeros_like(attn_mask, dtype=q.dtype).masked_fill(
                ~attn_mask, -torch.inf
            )
        return aten._scaled_dot_product_efficient_attention(
            q, k, v, attn_mask, False, 0.0, is_causal, scale=scale
        )[0]

    def lstm_cell(a, b, cell, a_bias=None, b_bias=None):
        i, f, g, o = (gates := a + b + (0 if a_bias is None else a_bias + b_bias)).chunk(4, 1)
        cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
        return o.sigmoid() * cell.tanh(), cell, gates

    def gru_cell(a, b, h, a_bias=None, b_bias=None):
        a, b = (
            (g if bias is None else g + bias).chunk(3, 1) for g, bias in ((a, a_bias), (b, b_bias))
        )
        new = (a[2] + (a[0] + b[0]).sigmoid() * b[2]).tanh()
        return new + (a[1] + b[1]).sigmoid() * (h - new), h.repeat(1, 5)

    for name, kernel in {
        "cudnn_batch_norm": lambda x, *args: (
            *aten.native_batch_norm(x, *args),
            x.new_empty(0, dtype=torch.uint8),
        ),
        "_scaled_dot_product_efficient_attention": efficient,
        "_fused_rms_norm": lambda *args: aten._fused_rms_norm.default.decompose(*args),
        "_thnn_fused_lstm_cell": lstm_cell,
        "_thnn_fused_gru_cell": gru_cell,
    }.items():
        _library.impl(name, kernel, "CUDA")
    _library.impl("scaled_dot_product_attention", sdpa, "AutogradCUDA")


def syncs():
    """Transfers and reads so far, each of which makes the host wait for a real device."""
    return sys.modules["torch"].ops.fake_device.syncs()
