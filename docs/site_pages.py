"""A MkDocs hook that adds the pages with no file in docs/: the front page, the changelog, the
contributors' guide and the API reference."""

from pathlib import Path

import griffe
from mkdocs.structure.files import File

from knowmat.core.about import INTERNAL_MEMBERS

ROOT = Path(__file__).parents[1]


def on_files(files, config):
    pages = {
        "index.md": (ROOT / "README.md").read_text("utf-8"),
        "CHANGELOG.md": (ROOT / "CHANGELOG.md").read_text("utf-8"),
        "CONTRIBUTING.md": (ROOT / "CONTRIBUTING.md").read_text("utf-8"),
    }
    for path, text in (pages | _api_pages()).items():
        files.append(File.generated(config, path, content=text))
    return files


def on_page_markdown(markdown, **_):
    """Links are written for the repository. In the site, all pages stand in one folder."""
    return markdown.replace("](docs/", "](").replace("](../", "](")


def _api_pages():
    package = griffe.load("knowmat", search_paths=[ROOT / "src"])
    modules = [package, *(member for member in _exported(package) if member.is_module)]
    pages, public = {}, []
    for module in modules:
        members = [member for member in _exported(module) if not member.is_module]
        members.sort(key=lambda member: not member.is_function)
        public += members
        title = f"::: {module.path}\n    options: {{heading_level: 1, members: false}}\n"
        pages[f"api/{module.name}.md"] = title + "".join(map(_entry, members))

    returned = _returned_classes(package, public)
    title = "# Returned objects\n\nFunctions return these. You never import or construct them.\n"
    pages["api/returned.md"] = title + "".join(
        _entry(kind, merge_init_into_class=False) for kind in returned
    )
    return pages


def _exported(module):
    """`knowmat.explain` is a function, and also the package that holds it."""
    found = [module[str(name)] for name in module.exports]
    return [m["function.explain"] if m.path == "knowmat.explain" else m for m in found]


def _returned_classes(package, public):
    """The classes of the package that public functions return, and that have no public name."""
    annotations = [member.returns for member in public if member.is_function]
    paths = {a.canonical_path for a in annotations if isinstance(a, griffe.ExprName)}
    kinds = [package[p.removeprefix("knowmat.")] for p in paths if p.startswith("knowmat.")]
    named = {member.canonical_path for member in public}
    unnamed = {kind.canonical_path: kind for kind in kinds if kind.canonical_path not in named}
    return sorted((kind for kind in unnamed.values() if kind.is_class), key=lambda kind: kind.name)


def _entry(member, **options):
    if member.name == "KnowledgeMatrix":
        options["filters"] = ["!^_", f"!^({'|'.join(INTERNAL_MEMBERS)})$", "^__r?matmul__$"]
    if member.name == "explain":  # Its heading names it as users do.
        path = "knowmat.explain"
        return f"\n## `explain` {{ #{path} }}\n" + _block(
            member, show_root_heading=False, show_root_toc_entry=False
        )
    return _block(member, **options)


def _block(member, **options):
    return f"\n::: {member.path}\n    options: { {'show_root_full_path': False, **options} }\n"
