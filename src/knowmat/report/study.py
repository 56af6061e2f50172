"""A study's report: one HTML page that loads nothing and runs nothing."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from knowmat.report.blocks import Block, Table, is_published, text
from knowmat.report.pages import TEMPLATES, image_url
from knowmat.report.study_figures import svg


def study_html(lead: str, blocks: Sequence[Block], record: Mapping[str, Any]) -> str:
    """The page for these blocks. `record` is what the study's summary.json holds."""
    return TEMPLATES.get_template("study.html").render(lead=lead, blocks=blocks, **record)


def _setting(value: Any) -> str:
    return text(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


TEMPLATES.filters |= {
    "text": text,
    "setting": _setting,
    "picture": lambda block: image_url(svg(block), "svg+xml"),
}
TEMPLATES.tests |= {"table": lambda block: isinstance(block, Table), "published": is_published}
