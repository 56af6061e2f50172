"""Ctrl-C at a chosen step of a call, and what it must leave as it was."""

import gc
import os
import signal
import sys
import warnings
from collections import Counter

import torch
from torch import nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

# The standard library's own locks are not safe from an exception at every line.
_ELSEWHERE = ("threading.py", "_base.py", "thread.py", "weakref.py", "_weakrefset.py", "weak.py")
_BORROWERS = (
    "contextlib.py", "grad_mode.py", "autocast_mode.py", "_python_dispatch.py", "overrides.py",
    "_fuser.py", "_contextlib.py", "random.py", "decorators.py", "pytorch.py", "modules.py",
    "record.py", "one_pass.py", "_record.py", "interrupts.py",
)  # fmt: skip


def state(model):
    c, backends = torch._C, torch.backends
    return {
        "modes": (c._len_torch_dispatch_stack(), c._len_torch_function_stack()),
        "flags": (is_in_torch_dispatch_mode(), c._is_torch_function_enabled()),
        "keys": (
            str(c._dispatch_tls_local_include_set()),
            str(c._dispatch_tls_local_exclude_set()),
        ),
        "call": nn.Module._call_impl,
        "grad": (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        "forward grad": c._is_fwd_grad_enabled(),
        "autocast": (torch.autocast_increment_nesting(), torch.autocast_decrement_nesting()),
        "precision": (torch.get_float32_matmul_precision(), backends.mkldnn.matmul.fp32_precision),
        "cudnn": (backends.cudnn.enabled, backends.cudnn.allow_tf32),
        "jit": c._get_graph_executor_optimize(),
        "stance": getattr(sys.modules.get("torch._dynamo.eval_frame"), "_stance", None),
        "threads": torch.get_num_threads(),
        "collector": gc.isenabled(),
        "random": hash(torch.get_rng_state().numpy().tobytes()),
        "filters": id(warnings.filters),
        "attributes": [{k: id(v) for k, v in vars(m).items()} for m in model.modules()],
        "weights": [tensor.tolist() for tensor in model.state_dict().values()],
    }


def traced(call, step):
    """Run `call`, and `step(frame, event)` at each line and call, and after each built-in call."""

    def trace(frame, event, _):
        if frame.f_code.co_filename.endswith(_ELSEWHERE):
            return None
        if event in ("call", "line"):
            step(frame, event)
        return trace

    def profile(frame, event, _):
        if event == "c_return" and not frame.f_code.co_filename.endswith((*_ELSEWHERE, __file__)):
            step(frame, event)

    before = sys.gettrace(), sys.getprofile()
    sys.settrace(trace)
    sys.setprofile(profile)
    try:
        call()
    finally:
        sys.setprofile(before[1])
        sys.settrace(before[0])


def moments(call, everywhere=False):
    """(code, line, event, count): the first and last time that each borrower's line is reached."""
    counts = Counter()
    for _ in range(2):  # Autocast's cache, which the first call fills, is checked in the second.
        call()
    traced(call, lambda frame, event: counts.update([(frame.f_code, frame.f_lineno, event)]))
    return [
        (*where, count)
        for where, last in counts.items()
        if everywhere or os.path.basename(where[0].co_filename) in _BORROWERS
        for count in sorted({1, (1 + last) // 2, last})
    ]


def interrupted(call, moment):
    """The `KeyboardInterrupt` that the call raises, if it gets a SIGINT at that moment."""
    code, line, kind, left = moment

    def step(frame, event):
        nonlocal left
        if frame.f_code is code and (frame.f_lineno, event) == (line, kind):
            left -= 1
            if not left:
                signal.raise_signal(signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    ignored, hook = [], sys.unraisablehook
    sys.unraisablehook = lambda _: ignored.append("in a finaliser")
    try:
        traced(call, step)
    except KeyboardInterrupt as error:
        return error
    finally:
        signal.signal(signal.SIGINT, handler)
        sys.unraisablehook = hook
    assert left > 0 or ignored, f"Ctrl-C was lost at {moment}"
    return None


def assert_left_as_found(call, model, most, everywhere=False):
    """At up to `most` moments: while the traceback is kept, as a notebook does, and after it."""
    found = moments(call, everywhere)
    before, stopped = state(model), 0
    for moment in found[:: -(-len(found) // most)]:
        error = interrupted(call, moment)
        stopped += error is not None
        assert not (left := differences(before, state(model))), (moment, left)
        del error
        assert not (left := differences(before, state(model))), (moment, left)
    assert stopped > min(most, len(found)) / 3


def differences(before, after):
    return {name: (before[name], now) for name, now in after.items() if now != before[name]}
