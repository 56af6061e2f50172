"""Lists what the manual and the API reference show, one fact a line.

Run this module to add new facts to surface.txt. It never removes a line: a fact that no longer
holds is listed in test_surface.py, with its upgrade step.
"""

import dataclasses
import inspect
import re
import typing
from pathlib import Path

import typer

import knowmat as km
from knowmat.cli import build_app
from knowmat.core.about import INTERNAL_MEMBERS

SNAPSHOT = Path(__file__).with_name("surface.txt")
_PROTOCOLS = {
    "__array__", "__bool__", "__call__", "__contains__", "__getitem__", "__iter__", "__len__",
    "__matmul__", "__rmatmul__", "_repr_html_",
}  # fmt: skip


def recorded():
    return set(SNAPSHOT.read_text("utf-8").splitlines())


def current():
    facts = {*_module("km", km), *_command("knowmat", typer.main.get_command(build_app()))}
    internal = re.compile(rf"km\.KnowledgeMatrix\.({'|'.join(INTERNAL_MEMBERS)})\b")
    return {fact for fact in facts if not internal.match(fact)}


def _module(path, module):
    for name in module.__all__:
        here, value = f"{path}.{name}", getattr(module, name)
        yield here
        if inspect.ismodule(value):
            yield from _module(here, value)
        elif inspect.isclass(value):
            yield from _members(here, value)
            # Users get a `KnowledgeMatrix` from functions, and do not construct one.
            if value is not km.KnowledgeMatrix and not issubclass(value, Exception):
                yield from _arguments(here, value)
        elif callable(value):
            yield from _arguments(here, value)
            returned = inspect.signature(value).return_annotation
            yield from _returned(f"{here}()", returned, value)
        else:
            yield from (f"{here} holds {item}" for item in value)


def _returned(path, annotation, function):
    """The members of a result's class, and of the items of a result that is a mapping."""
    kind = (
        inspect.unwrap(function).__globals__.get(annotation)
        if isinstance(annotation, str)
        else annotation
    )
    if not _is_ours(kind) or kind in (km.KnowledgeMatrix, km.studies.Result):
        return
    yield from _members(path, kind)
    for base in getattr(kind, "__orig_bases__", ()):
        for item in typing.get_args(base):
            yield from _returned(f"{path}[...]", item, function)


def _is_ours(kind):
    return inspect.isclass(kind) and kind.__module__.startswith("knowmat")


def _members(path, kind):
    for base in kind.__mro__[1:]:
        if issubclass(base, Exception):
            yield f"{path} is a {base.__name__}"
    if dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind)]
    elif inspect.isfunction(kind.__init__):
        names = re.findall(r"self\.(\w+)(?=[:,]| =)", inspect.getsource(kind.__init__))
    else:
        names = []
    yield from (f"{path}.{name}" for name in names if not name.startswith("_"))
    for name in {name for base in filter(_is_ours, kind.__mro__) for name in vars(base)}:
        if name in _PROTOCOLS or not name.startswith("_"):
            yield f"{path}.{name}"
            member = getattr(kind, name)
            if inspect.isroutine(member) and callable(member) and not name.startswith("_"):
                yield from _arguments(f"{path}.{name}", member)


def _arguments(path, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for position, parameter in enumerate(parameters):
        if parameter.kind is parameter.VAR_KEYWORD:
            for options in typing.get_args(parameter.annotation):
                yield from (f"{path}({name}=)" for name in options.__annotations__)
            yield f"{path}(**)"
        elif not parameter.name.startswith("_"):
            star = "*" if parameter.kind is parameter.VAR_POSITIONAL else ""
            default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
            place = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else position
            yield f"{path}({star}{parameter.name}{default}) at {place}"


def _command(path, command):
    yield path
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    for position, argument in enumerate(arguments):
        yield f"{path} argument {position}: nargs={argument.nargs}, required={argument.required}"
    for option in command.params:
        for flag in () if option in arguments else (*option.opts, *option.secondary_opts):
            form = "switch" if option.is_flag else "repeatable" if option.multiple else "value"
            yield f"{path} {flag}: {form}, default={option.default}, required={option.required}"
    for name, child in getattr(command, "commands", {}).items():
        yield from _command(f"{path} {name}", child)


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in sorted(recorded() | current())), "utf-8")
