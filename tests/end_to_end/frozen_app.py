"""The application that test_install.py freezes. It takes a bundle, and a file in which it notes each of its starts."""

import json
import sys
from importlib.util import find_spec
from pathlib import Path

with Path(sys.argv[2]).open("a") as starts:
    print("started", file=starts)

import foredraft.exporter.auto_export  # as the command does. It leads to all that exporting needs
from foredraft.engines.cuda_kernels.compiler import source_of
from foredraft.engines.kernels.library import choose
from foredraft.runtime.diagnostics.workload import built_in_questions


def record(**properties):
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


SCHEMAS = [
    record(ok={"type": "boolean"}),
    record(code={"$ref": "#/$defs/code"}) | {"$defs": {"code": {"type": "string", "pattern": "^[A-Z]{3}$"}}},
]

with foredraft.Generator(sys.argv[1], threads=1) as generator:
    answers = [generator.generate("Hello", json_schema=schema, max_tokens=200).text for schema in SCHEMAS]
found = {
    "answers": answers,
    "variant": choose().variant,
    "cuda_source": source_of("product_narrow.cu"),
    "prompts": len(built_in_questions()),
    "exporter": [name for name in ("onnx", "safetensors", "huggingface_hub", "torch") if find_spec(name)],
}
print(json.dumps(found))
