"""Filling the files in `templates/`. Every string is escaped, so none can become markup."""

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from ...errors import visible


def render(name: str, **values: object) -> Markup:
    environment = Environment(
        loader=PackageLoader(str(__package__), "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: visible(value) if type(value) is str else value,
    )
    return Markup(environment.get_template(name).render(values))
