"""Jinja templates for reports and pages. Every value is escaped."""

from pathlib import Path

import jinja2


def render_template(template: str, **values: object) -> str:
    """Return the file `template`, a path relative to the package, rendered with `values`."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    return environment.get_template(template).render(values)
