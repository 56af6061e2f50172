"""The rules on private modules. import-linter holds the order of the imports."""

import ast
import inspect
import pkgutil
from pathlib import Path

import knowmat as km

PUBLIC_MODULES = [value for name in km.__all__ if inspect.ismodule(value := getattr(km, name))]


def test_modules_inside_a_public_package_start_with_an_underscore():
    inside = [
        found.name
        for package in PUBLIC_MODULES
        for found in pkgutil.iter_modules(getattr(package, "__path__", []), f"{package.__name__}.")
    ]
    assert "knowmat.symmetry._edited" in inside
    assert [name for name in inside if not name.rpartition(".")[2].startswith("_")] == []


def imported(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (start + alias.name for alias in node.names)


def test_no_package_imports_a_private_module_or_name_of_another():
    root = Path(km.__file__).parent
    private = {
        (path.relative_to(root).parts[0], name)
        for path in root.rglob("*.py")
        for name in imported(path)
        if name.startswith("knowmat.") and "._" in name and not name.endswith("__")
    }
    assert ("attacks", "knowmat.attacks._run.run") in private
    assert {(user, name) for user, name in private if name.split(".")[1] != user} == set()
