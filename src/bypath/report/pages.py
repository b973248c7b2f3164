"""Fills a template. Every value is escaped, and a name that is missing is an error."""

from typing import Any

import jinja2

from bypath.report.plots import brief


def render(template: str, **values: Any) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("bypath.report"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    return templates.get_template(template).render(brief=brief, **values)
