"""The tools that a call offers, and what their schemas say of each parameter."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple

from msgspec import Meta, Struct

from .markers import CallFormat

Schema = dict[str, Any]

ANNOTATIONS = frozenset({"title", "description", "default", "examples", "deprecated", "$comment", "$schema"})
DEFINITIONS = ("$defs", "definitions")

Name = Annotated[str, Meta(min_length=1, max_length=256)]


class Function(Struct, omit_defaults=True):
    name: Name
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None  # its calls always meet its schema

    @property
    def properties(self) -> dict[str, Any]:
        found = (self.parameters or {}).get("properties")
        return found if isinstance(found, dict) else {}

    def alternatives(self, parameter: str) -> list[Schema]:
        """The schemas of which a parameter must meet one, with `$ref`, `anyOf` and lists of types written out."""
        found: list[Schema] = []
        seen = set()
        waiting = [self.properties.get(parameter, {})]
        while waiting:
            schema = waiting.pop()
            if id(schema) in seen:
                continue
            seen.add(id(schema))
            if not isinstance(schema, dict):
                found.append({})
                continue
            keywords = schema.keys() - ANNOTATIONS
            if keywords == {"$ref"} and (defined := self.defined(schema["$ref"])) is not None:
                waiting.append(defined)
            elif keywords == {"anyOf"} and isinstance(schema["anyOf"], list):
                waiting += reversed(schema["anyOf"])
            elif isinstance(schema.get("type"), list):
                found += [schema | {"type": kind} for kind in schema["type"]]
            else:
                found.append(schema)
        return found

    def defined(self, reference: object) -> object:
        """The schema that a `$ref` names, or None."""
        for keyword in DEFINITIONS:
            defined = (self.parameters or {}).get(keyword)
            if isinstance(defined, dict):
                name = str(reference).removeprefix(f"#/{keyword}/")
                if name in defined:
                    return defined[name]
        return None


class ToolUse(NamedTuple):
    """What an answer may call, and how its model writes calls."""

    functions: Sequence[Function]
    formats: Sequence[CallFormat]
    required: bool = False
    parallel: bool = True

    @property
    def strict_functions(self) -> list[Function]:
        return [function for function in self.functions if function.strict]


Conforms = Callable[[Function, str], bool]  # whether these arguments, as JSON, meet a strict function's schema


def is_free_text(schema: Schema) -> bool:
    return schema.get("type") == "string" and schema.keys() - ANNOTATIONS == {"type"}


def listed_strings(schema: Schema) -> list[str]:
    """The values of an `enum` or a `const` that has only strings. Empty for any other schema."""
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    is_plain = schema.keys() - ANNOTATIONS <= {"type", "enum", "const"} and schema.get("type", "string") == "string"
    if is_plain and isinstance(values, list) and all(isinstance(value, str) for value in values):
        return values
    return []
