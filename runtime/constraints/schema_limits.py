"""Refusing a schema that would crash or stall the process, before the process compiles it.

No measure of a schema's size bounds what it costs: a few hundred bytes of patterns can take minutes, and a chain of
references overflows the compiler's stack. So all but plain schemas are first compiled in a child process.
"""

import hashlib
import json
import subprocess
import time
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...engines.own_python import own_python
from ...errors import SchemaError
from ..text.prompt_limits import Check, levels
from . import schema_trial

LARGEST_SCHEMA = 100_000  # bytes of JSON
DEEPEST_SCHEMA = 64  # objects and arrays within each other

_TRIAL_SECONDS = 2  # of CPU time
_TRIAL_MEMORY = 128 << 20
_TRIAL_WAIT = 20  # seconds on the clock, for a system that doesn't limit CPU time
_POLL = 0.02  # seconds
_REMEMBERED = 4096  # verdicts

# A plain schema costs in proportion to its size, and is small.
_PLAIN_BYTES = 4000
_PLAIN_CONTAINERS = 100
_COSTLY_KEYWORDS = ("$ref", "pattern", "allOf", "oneOf", "multipleOf", "minItems", "propertyNames", "x-guidance")


def check_schema(schema: dict[str, Any], name: str) -> None:
    """Raise `SchemaError` if `schema` is too deep, too large or not JSON. `name` is what the error calls it."""
    level: list[Any] = [schema]
    for _ in range(DEEPEST_SCHEMA):
        inside = (item for outer in level for item in (outer.values() if isinstance(outer, dict) else outer))
        level = list({id(item): item for item in inside if isinstance(item, dict | list | tuple)}.values())
    if level:
        raise SchemaError(
            f"{name} is nested more than {DEEPEST_SCHEMA} deep. Move its inner parts to `$defs`, and refer to "
            "them with `$ref`."
        )
    for counts in levels(schema, LARGEST_SCHEMA):  # in Python, a few shared parts can stand for gigabytes of JSON
        if max(counts) > LARGEST_SCHEMA:
            raise _too_large(name, f"at least {max(counts)}")
    try:
        encoded = json.dumps(schema, allow_nan=False, ensure_ascii=False, separators=(",", ":")).encode()
    except (TypeError, ValueError) as error:
        raise SchemaError(f"{name} is not JSON ({error}). Give a dict as `json.loads` returns it.") from None
    if len(encoded) > LARGEST_SCHEMA:
        raise _too_large(name, str(len(encoded)))


def is_plain(schema: str) -> bool:
    return (
        len(schema) <= _PLAIN_BYTES
        and schema.count("{") + schema.count("[") <= _PLAIN_CONTAINERS
        and not any(f'"{keyword}' in schema for keyword in _COSTLY_KEYWORDS)
    )


class Trials:
    """Tries grammars in child processes, and remembers the verdicts."""

    def __init__(self) -> None:
        self._verdicts: dict[tuple[Hashable, bytes], bool] = {}

    def require_affordable(self, name: str, grammar: str, library: Path, check: Check, scope: Hashable) -> None:
        """Raise `SchemaError` unless `grammar` compiles within the limits in a child process.

        The verdict is remembered for `scope`. `name` is for the error, and `library` is llguidance's folder.
        """
        key = scope, hashlib.sha256(grammar.encode()).digest()
        affordable = self._verdicts.get(key)
        if affordable is None:
            affordable = _passes_trial(grammar, library, check)
            if len(self._verdicts) >= _REMEMBERED:
                self._verdicts.clear()
            self._verdicts[key] = affordable
        if not affordable:
            raise SchemaError(
                f"{name} passes a limit on compiling: {_TRIAL_SECONDS} seconds, {_TRIAL_MEMORY >> 20} MiB, or "
                "about 200 levels through `$ref`. Give it fewer optional properties, simpler patterns or shorter "
                "chains of references."
            )


def _passes_trial(grammar: str, library: Path, check: Check) -> bool:
    """Compile `grammar` in a child process, and return whether that stayed within the limits.

    Also returns True where no trial can run, as in an application that has no Python to start.
    """
    if not (python := own_python()):
        return True
    limits = [str(_TRIAL_SECONDS), str(_TRIAL_MEMORY)]
    try:
        child = subprocess.Popen(
            [python, "-I", "-S", schema_trial.__file__, str(library.parent), *limits],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # or Ctrl-C would count against the schema
        )
    except OSError:
        return True
    with child:
        try:
            said = _output_of(child, grammar.encode(), check)
        finally:
            child.kill()
    return said is not None and (child.returncode == 0 or said != schema_trial.READY)


def _output_of(child: subprocess.Popen[bytes], given: bytes, check: Check) -> bytes | None:
    """Send `given` to the child's input, and return its output, or None if it doesn't end in time."""
    assert child.stdin and child.stdout
    with suppress(OSError), child.stdin:  # it may have failed to start
        child.stdin.write(given)
    deadline = time.monotonic() + _TRIAL_WAIT
    while time.monotonic() < deadline:
        check()
        with suppress(subprocess.TimeoutExpired):
            child.wait(_POLL)
            return child.stdout.read()
    return None


def _too_large(name: str, size: str) -> SchemaError:
    return SchemaError(
        f"{name} has {size} bytes, and the limit is {LARGEST_SCHEMA}. Leave out its descriptions, which the "
        "model never sees, or split the task."
    )
