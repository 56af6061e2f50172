"""The one rule on private modules. import-linter holds the order of the imports."""

import inspect
import pkgutil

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
