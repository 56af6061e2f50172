"""Each runs a file of cases in a process of its own, since a device cannot be taken away again."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

HERE = Path(__file__).parent
needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")


def emulate(device, cases, **environment):
    has_ninja = shutil.which("ninja") or shutil.which("ninja", path=Path(sys.executable).parent)
    if sys.platform != "linux" or not shutil.which("g++") or not has_ninja:
        pytest.skip("an emulated device needs Linux, g++ and ninja")
    command = [sys.executable, "-m", "tests.devices.emulate", device, "--tb=short", HERE / cases]
    done = subprocess.run(
        command, cwd=HERE.parents[1], env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-3000:]
    assert " passed" in done.stdout


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_the_public_api(device):
    emulate(device, "api_cases.py")


@needs_triton
def test_the_triton_back_end_under_the_interpreter():
    emulate("cuda", "triton_cases.py", TRITON_INTERPRET="1")


@needs_triton
@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("name", ["stencil", "sums", "emit", "expand"])
def test_every_kernel_compiles(name, architecture):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from knowmat.contract.backends.gpu import kernels, runner

    kernel, tile = getattr(kernels, name), runner.TILE
    floats = {"arena", "scales", "weights", "factors", "out", "head", "body"}
    lists = {"starts", "channels", "addends", "lines", "taps"}
    kinds = dict.fromkeys(kernel.arg_names, "i32")
    kinds |= {arg: "*fp32" for arg in kinds if arg in floats}
    kinds |= {arg: "*i32" for arg in kinds if arg.removeprefix("source_") in lists}
    if name == "sums":
        kinds["starts"] = "*i64"
    sizes = {arg: getattr(tile, arg.lower()) for arg in kinds if arg.isupper()}
    source = ASTSource(kernel, kinds | dict.fromkeys(sizes, "constexpr"), sizes)
    compiled = triton.compile(source, target=GPUTarget("cuda", architecture, 32))
    assert compiled.asm["cubin"]
    assert ("mma" in compiled.asm["ptx"]) == ("PRECISION" in sizes)
    assert compiled.metadata.shared <= 99 * 1024, "the least that an Ampere card offers"
