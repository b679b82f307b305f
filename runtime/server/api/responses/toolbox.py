"""The Responses API's kinds of tool, each of which a model is offered as a function."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Struct

from ....parsing.tools import Function, Name
from .. import custom_tools
from ..body import invalid, unsupported_type
from ..reply import Json

SEARCH = "tool_search"  # a type of tool, and the name that the model knows it by

CallKind = Literal["function_call", "custom_tool_call", "tool_search_call"]


class _Format(Struct):
    syntax: Literal["lark", "regex"] | None = None
    definition: str = ""


class _Custom(Struct):
    name: Name
    description: str | None = None
    format: _Format | None = None


class _Namespace(Struct):
    name: Name
    tools: list[Json]
    description: str | None = None


class Tool(NamedTuple):
    """A tool's kind, name and namespace as the client knows them. The model may know it by another name."""

    kind: CallKind
    name: str
    namespace: str | None = None


def is_left_out(tool: Json) -> bool:
    """Whether `tool` is a web search, which is left out of the prompt.

    Codex offers the web search to every model, but nothing here could run it.
    """
    return str(tool.get("type")).startswith("web_search")


class Toolbox:
    """A request's tools as functions for the model, with the mapping between their names and the client's.

    A function in a namespace keeps its own name for the model. If another function has that name, the namespace becomes
    a prefix.
    """

    def __init__(self, tools: Sequence[Json]) -> None:
        found: dict[tuple[str | None, str], tuple[Tool, Function]] = {}
        for index, tool in enumerate(tools):
            try:
                found |= {(each.namespace, each.name): (each, function) for each, function in _read(tool, None)}
            except msgspec.ValidationError as error:
                raise invalid(error, f"$.tools[{index}]") from None
        self.functions: list[Function] = []
        self.by_function: dict[str, Tool] = {}  # by the name that the model knows
        self._names: dict[tuple[str | None, str], str] = {}
        for key, (own, function) in found.items():
            name = own.name
            while own.namespace and (name in self.by_function or (None, name) in found):
                name = f"{own.namespace}__{name}"
            self.functions.append(msgspec.structs.replace(function, name=name))
            self.by_function[name] = own
            self._names[key] = name

    def function_name(self, name: str, namespace: str | None) -> str:
        return self._names.get((namespace, name), name)

    def needs_whole_call(self, function_name: str) -> bool:
        """Whether calls of this function must be held back until they are complete.

        That is so for every tool but a plain function, since the client gets something other than the arguments' text.
        """
        return self.by_function[function_name].kind != "function_call"


def _read(tool: Json, namespace: _Namespace | None) -> Iterator[tuple[Tool, Function]]:
    kind = tool.get("type")
    if kind == "namespace" and namespace is None:
        namespace = msgspec.convert(tool, _Namespace)
        for each in namespace.tools:
            yield from _read(each, namespace)
    elif kind == "function":
        yield _within(namespace, "function_call", msgspec.convert(tool, Function))
    elif kind == "custom":
        custom = msgspec.convert(tool, _Custom)
        form = custom.format or _Format()
        function = custom_tools.as_function(custom.name, custom.description, form.syntax, form.definition)
        yield _within(namespace, "custom_tool_call", function)
    elif kind == SEARCH and tool.get("execution") == "client":
        named: dict[str, Any] = tool | {"name": SEARCH}
        yield _within(None, "tool_search_call", msgspec.convert(named, Function))
    elif kind != SEARCH and not is_left_out(tool):  # a hosted search finds nothing new, since every tool is offered
        raise unsupported_type("A tool", kind, "Offer tools of the types function, custom and namespace.", "tools")


def _within(namespace: _Namespace | None, kind: CallKind, function: Function) -> tuple[Tool, Function]:
    if namespace and namespace.description:
        description = "\n".join(filter(None, [namespace.description, function.description]))
        function = msgspec.structs.replace(function, description=description)
    return Tool(kind, function.name, namespace.name if namespace else None), function
