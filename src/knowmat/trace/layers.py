"""Where the model's modules, attentions and biases are in its quiver, and what they are called."""

import difflib
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from torch import Tensor, nn

from knowmat.core.errors import InvalidInput
from knowmat.quiver import Shape, View
from knowmat.trace.modules import ModuleCall
from knowmat.trace.tape import Place

INPUT = ":input"


@dataclass(frozen=True, eq=False)
class Site:
    """A module's first input or its output.

    Attributes:
        mark: its number among the tape's marks.
        varying: it depends on the model's input.
        vertex: None if it is not in the quiver, because it feeds only frozen values or nothing.
        view: the part of the vertex that it is, if not the vertex as it stands.
        is_shared: unless its mark is aliased, the vertex may have readers that a hook would miss.
    """

    call: ModuleCall
    is_input: bool
    mark: int
    shape: Shape
    varying: bool
    vertex: int | None
    view: View | None
    is_shared: bool

    def taken_from(self, stack: Tensor) -> Tensor:
        """(R, *vertex's shape) -> (R, *shape)."""
        return stack if self.view is None else self.view.push(stack)


@dataclass(frozen=True, eq=False)
class Heads:
    """The output of one product of weights and values. The last three are as in `Attention`."""

    call: ModuleCall | None
    vertex: int | None
    layout: Shape
    width_first: bool
    is_usual: bool


@dataclass(frozen=True, eq=False)
class Layers:
    """Names are worked out on first use.

    Attributes:
        places: the operation that made each vertex.
    """

    sites: Sequence[Site]
    attentions: Sequence[Heads]
    places: Mapping[int, Place]

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The modules whose output depends on the input, in the order in which they return."""
        return tuple(
            n for n, site in self.sites_by_name.items() if n and site.varying and not site.is_input
        )

    @property
    def vertices(self) -> dict[str, int]:
        """Where each of `names` is, if it is in the quiver."""
        found = ((name, self.sites_by_name[name].vertex) for name in self.names)
        return {name: vertex for name, vertex in found if vertex is not None}

    def name_of(self, call: ModuleCall | None) -> str:
        """Empty for the outermost module, and outside any."""
        return "" if call is None else self._calls.get(call) or self._path(call)

    def output_of(self, call: ModuleCall | None) -> Site | None:
        return None if call is None else self.sites_by_name.get(self.name_of(call))

    def by_vertex(self) -> dict[int, str]:
        """The last layer that returns each. A later shortcut, or a slice, does not rename it."""
        found: dict[int, str] = {}
        previous = None
        for name, vertex in self.vertices.items():
            site = self.sites_by_name[name]
            is_aside = vertex != previous or (site.view is not None and site.view.partial)
            if not (vertex in found and site.is_shared and is_aside):
                found[vertex] = name
            previous = vertex
        return found

    def matching(self, patterns: Iterable[str]) -> dict[str, Site]:
        """The sites that the patterns name. A pattern that names none is refused."""
        found: dict[str, Site] = {}
        for pattern in patterns:
            form = form_of_name(pattern)
            named = {n: s for n, s in self.sites_by_name.items() if form.fullmatch(n)}
            # The outermost module has no name for a wildcard to match.
            usable = {n: s for n, s in named.items() if s.varying and n[:1] not in ("", ":")}
            if "*" not in pattern and named and named[pattern].varying:
                usable = named
            if not usable:
                raise self._unknown(pattern, constant=bool(named))
            found |= usable
        return found

    def one(self, pattern: str) -> Site:
        first, *others = (found := self.matching([pattern])).values()
        if others:
            some = ", ".join(map(repr, list(found)[:3]))
            raise InvalidInput(
                f"{pattern!r} matches {len(found)} layers. Name one, such as {some}."
            )
        return first

    def within(self, vertices: Mapping[int, int]) -> "Layers":
        """The layers of a part of the quiver, given the new number of each vertex that it keeps."""
        kept: dict[int | None, int] = dict(vertices.items())
        return Layers(
            [replace(s, vertex=kept.get(s.vertex), varying=s.vertex in kept) for s in self.sites],
            [replace(h, vertex=kept[h.vertex]) for h in self.attentions if h.vertex in kept],
            {kept[vertex]: place for vertex, place in self.places.items() if vertex in kept},
        )

    @cached_property
    def sites_by_name(self) -> dict[str, Site]:
        return {self.name_of(s.call) + (INPUT if s.is_input else ""): s for s in self.sites}

    @cached_property
    def _calls(self) -> dict[ModuleCall, str]:
        calls = list(dict.fromkeys(site.call for site in self.sites))
        return dict(zip(calls, numbered(map(self._path, calls)), strict=True))

    @cached_property
    def _paths(self) -> dict[nn.Module, str]:
        return module_paths(site.call.root for site in self.sites)

    def _path(self, call: ModuleCall) -> str:
        if call.module in self._paths:
            return self._paths[call.module]
        if call.parent is None:
            return ""
        # It is not registered, as with a module in a plain list, or one that `forward` makes.
        return f"{self._path(call.parent)}.{type(call.module).__name__}".lstrip(".")

    def _unknown(self, pattern: str, constant: bool) -> InvalidInput:
        if constant:
            return InvalidInput(
                f"{pattern!r} does not depend on the input, so it has no contributions of its own. "
                "M.biases() shows what constants add."
            )
        return no_such_layer(pattern, self.names)


def form_of_name(pattern: str) -> re.Pattern[str]:
    """A wildcard stands for one step of a name, or for a part of one."""
    if not isinstance(pattern, str):
        raise InvalidInput(
            f"A layer is given by its name in M.layers, not as a {type(pattern).__name__}. "
            "Pass several names as separate arguments."
        )
    return re.compile("[^.:]*".join(map(re.escape, pattern.split("*"))))


def no_such_layer(pattern: str, names: Sequence[str]) -> InvalidInput:
    if not names:
        return InvalidInput(
            f"There is no layer {pattern!r}: the pass calls no submodule. A scripted or "
            "exported model hides them, so use the module that it was made from."
        )
    bare = pattern.removesuffix(INPUT)
    ending = re.compile(r".*\." + "[^.]*".join(map(re.escape, bare.split("*"))))
    near = [name for name in names if ending.fullmatch(name)][:3]
    near = near or difflib.get_close_matches(bare, names, 3, 0)
    return InvalidInput(
        f"No layer that this pass calls matches {pattern!r}. The nearest names are "
        f"{', '.join(map(repr, near))}; M.layers lists them all."
    )


def module_paths(outermost: Iterable[nn.Module]) -> dict[nn.Module, str]:
    """Of several outermost modules, all but the largest put their class before their names."""
    roots = {root: dict(root.named_modules()) for root in dict.fromkeys(outermost)}
    main = max(roots, key=lambda root: len(roots[root]), default=None)
    paths: dict[nn.Module, str] = {}
    if main is not None and (len(roots) == 1 or len(roots[main]) > 1):
        paths = {module: name for name, module in roots.pop(main).items()}
    prefixes = numbered((type(root).__name__ for root in roots), "_")
    for prefix, modules in zip(prefixes, roots.values(), strict=True):
        for name, module in modules.items():
            paths.setdefault(module, f"{prefix}.{name}" if name else prefix)
    return paths


def numbered(names: Iterable[str], mark: str = "#") -> Iterator[str]:
    """The names, with "#2", "#3" and so on after those that have come before."""
    seen: Counter[str] = Counter()
    for name in names:
        seen[name] += 1
        yield name if seen[name] == 1 or not name else f"{name}{mark}{seen[name]}"
