"""file.py:factory: the user's own model, built by a function or class in a Python file."""

import ast
import importlib.util
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

import xxhash
from torch import nn

from knowmat.core.errors import InvalidInput, KnowmatError
from knowmat.models.model import LoadedModel, Request, from_module

# The modules and packages that model files have imported from beside them, with the folder.
_NEIGHBOURS: dict[str, Path] = {}


def load(request: Request) -> LoadedModel:
    """The model as built, with its source code in place of a fingerprint."""
    if request.name.endswith(".py"):
        raise InvalidInput(f"Name the function that builds the model, as in {request.name}:build.")
    file, _, factory = request.name.rpartition(":")
    path = request.existing_file(file)
    # What the file prints would spoil the output of --json.
    with redirect_stdout(sys.stderr), _importing_from(path.parent.resolve()):
        module = _build(path, factory)
    # Through the syntax tree, so that editing a comment does not make it another model.
    code = f"{factory}\n{ast.unparse(ast.parse(path.read_bytes()))}"
    return from_module(request.name, module, code)


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    """Let a model file import its neighbours, and not another model's of the same names."""
    for top in [top for top, home in _NEIGHBOURS.items() if home != folder]:
        del _NEIGHBOURS[top]
        for name in [name for name in sys.modules if name.partition(".")[0] == top]:
            del sys.modules[name]
    before = set(sys.modules)
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        for name in sys.modules.keys() - before:
            top = name.partition(".")[0]
            file = Path(getattr(sys.modules[name], "__dict__", {}).get("__file__") or "")
            beside = file == folder / f"{top}.py" or file.is_relative_to(folder / top)
            if beside and top not in before:
                _NEIGHBOURS[top] = folder


def _build(path: Path, factory: str) -> nn.Module:
    name = f"_knowmat_model_{xxhash.xxh32_hexdigest(os.fsencode(path))}"
    source = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None))
    source.__file__ = str(path)
    sys.modules[name] = source  # Dataclasses and pickle look classes up here.
    try:
        # Compiled here because an import would trust bytecode cached within the same second.
        exec(compile(path.read_bytes(), path, "exec"), vars(source))
        if not hasattr(source, factory):
            own = [k for k, v in vars(source).items() if getattr(v, "__module__", None) == name]
            raise InvalidInput(
                f"{path} defines no {factory!r}. Name a function or class that builds the model "
                f"with no arguments; the file has: {', '.join(own) or 'none'}."
            )
        found = getattr(source, factory)
        module = found() if callable(found) and not isinstance(found, nn.Module) else found
    except KnowmatError:
        raise
    except (Exception, SystemExit) as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
        place = f"{path}, line {frames[-1].lineno}" if frames else str(path)
        raise InvalidInput(
            f"Building the model failed in {place}: {type(error).__name__}: {error}. The file must "
            f"import cleanly, and {factory}() must need no arguments."
        ) from error
    if not isinstance(module, nn.Module):
        raise InvalidInput(
            f"{factory} in {path} gave a {type(module).__name__}. Return a torch.nn.Module."
        )
    return module
