"""Fills a template. Every value is escaped, and a name that is missing is an error."""

from pathlib import Path
from typing import Any

import jinja2

from bypath.report.plots import brief

OWN_MARK = (
    b"""content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">\n<link rel="icon" href="data:,">"""
)


def render(template: str, **values: Any) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("bypath.report"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    return templates.get_template(template).render(brief=brief, **values)


def is_our_page(path: Path) -> bool:
    """Whether it starts as every page of ours does, and so may be replaced."""
    with path.open("rb") as file:
        return OWN_MARK in file.read(1024)
