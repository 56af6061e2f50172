"""A study's report: one HTML page that loads nothing and runs nothing."""

import base64
import json
from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import Any

import jinja2

from knowmat.report.blocks import Block, Table, is_published, text
from knowmat.report.study_figures import svg


def study_html(lead: str, blocks: Sequence[Block], record: Mapping[str, Any]) -> str:
    """The page for these blocks. `record` is what the study's summary.json holds."""
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"text": text, "setting": _setting, "picture": _picture}
    environment.tests |= {
        "table": lambda block: isinstance(block, Table),
        "published": is_published,
    }
    source = files("knowmat.report").joinpath("study.html").read_text("utf-8")
    return environment.from_string(source).render(lead=lead, blocks=blocks, **record)


def _setting(value: Any) -> str:
    return text(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def _picture(block: Any) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(svg(block)).decode()
