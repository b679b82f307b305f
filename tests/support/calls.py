"""Tool calls as each family of models writes them."""

import json

from foredraft.runtime.parsing.call_finder import CallFinder
from foredraft.runtime.parsing.events import without_broken
from foredraft.runtime.parsing.markers import CALL_FORMATS
from foredraft.runtime.parsing.tools import Function, ToolUse

PARAMETERS = {
    "type": "object",
    "properties": {
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "exact": {"type": "boolean"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "port": {"type": "string", "description": "Its name."},
        "scale": {"$ref": "#/$defs/scale"},
        "sizes": {"type": "array", "items": {"type": "integer"}, "maxItems": 3},
    },
    "required": ["port"],
    "additionalProperties": False,
    "$defs": {"scale": {"enum": ["m", "1"], "type": "string"}},
}
FUNCTIONS = [Function("tide", "Gives the tides.", PARAMETERS), Function("tide_now")]
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": PARAMETERS}}]
ARGUMENTS = {"days": 2, "exact": True, "note": None, "port": 'Ré\'s "quay"\n  7\\', "scale": "1", "sizes": [1]}


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


def as_json(calls, key="arguments"):
    return [dumps({"name": name, key: arguments}) for name, arguments in calls]


def as_python(calls, spell=repr):
    return [f"{name}({', '.join(f'{k}={spell(v)}' for k, v in arguments.items())})" for name, arguments in calls]


def as_xml(calls):
    def parameter(key, value):
        return f"<parameter={key}>\n{dumps(value) if isinstance(value, list | dict) else value}\n</parameter>\n"

    return [f"<function={name}>\n{''.join(map(parameter, given, given.values()))}</function>" for name, given in calls]


def as_gemma(calls, quote):
    def spell(value):
        if isinstance(value, dict):
            return "{" + ",".join(f"{key}:{spell(item)}" for key, item in value.items()) + "}"
        if isinstance(value, list):
            return f"[{','.join(map(spell, value))}]"
        return f"{quote}{value}{quote}" if isinstance(value, str) else dumps(value)

    return [f"call:{name}{spell(arguments)}" for name, arguments in calls]


def each(opener, bodies, closer="", between=""):
    return between.join(f"{opener}{body}{closer}" for body in bodies)


def listed(bodies):
    return f"[{', '.join(bodies)}]"


# By family: how it writes (name, arguments) pairs, and those of its markers that are special tokens.
WRITERS = {
    "qwen3": (lambda calls: each("<tool_call>\n", as_json(calls), "\n</tool_call>", "\n"), ()),
    "qwen3.5": (lambda calls: each("<tool_call>\n", as_xml(calls), "\n</tool_call>", "\n"), ()),
    "mistral": (lambda calls: "[TOOL_CALLS] " + listed(as_json(calls)), ("[TOOL_CALLS]",)),
    "ministral3": (
        lambda calls: each("[TOOL_CALLS]", [f"{name}[ARGS]{dumps(given)}" for name, given in calls]),
        ("[TOOL_CALLS]", "[ARGS]"),
    ),
    "llama json": (lambda calls: "; ".join(as_json(calls, "parameters")), ()),
    "llama tag": (lambda calls: each("<|python_tag|>", as_json(calls, "parameters")), ("<|python_tag|>",)),
    "llama python": (lambda calls: listed(as_python(calls)), ()),
    "lfm2": (
        lambda calls: f"<|tool_call_start|>{listed(as_python(calls))}<|tool_call_end|>",
        ("<|tool_call_start|>", "<|tool_call_end|>"),
    ),
    "olmo3": (lambda calls: each("<function_calls>", as_python(calls, dumps), "</function_calls>"), ()),
    "gemma3": (lambda calls: each("```tool_code\n", as_python(calls), "\n```", "\n"), ()),
    "gemma4": (
        lambda calls: each("<|tool_call>", as_gemma(calls, '<|"|>'), "<tool_call|>"),
        ("<|tool_call>", "<tool_call|>", '<|"|>'),
    ),
    "functiongemma": (
        lambda calls: each("<start_function_call>", as_gemma(calls, "<escape>"), "<end_function_call>"),
        (),
    ),
    "granite": (lambda calls: "<|tool_call|>" + listed(as_json(calls)), ("<|tool_call|>",)),
    "phi4": (lambda calls: f"<|tool_call|>{listed(as_json(calls))}<|/tool_call|>", ("<|tool_call|>", "<|/tool_call|>")),
}


def finder(functions=FUNCTIONS, formats=CALL_FORMATS, **settings):
    return CallFinder(ToolUse(functions, formats), **settings)


def outcome(events):
    """The text, and the (name, arguments) of each whole call."""
    events = without_broken(events)
    names, arguments = ([event.text for event in events if event.kind == kind] for kind in ("name", "arguments"))
    text = "".join(event.text for event in events if event.kind == "text")
    return text, list(zip(names, map(json.loads, arguments), strict=True))
