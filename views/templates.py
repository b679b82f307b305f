"""Filling the templates beside this file. Every string is escaped, so none can become markup."""

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from .text import visible


def render(name: str, **values: object) -> Markup:
    environment = Environment(
        loader=PackageLoader(str(__package__), "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: visible(value) if type(value) is str else value,
    )
    return Markup(environment.get_template(name).render(values))
