"""A file of prompts, as `--prompts` takes it: text, JSON Lines or JSON."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from ...errors import ForedraftError
from .prompt_files import check_no_trailing_comma, read_lines

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_JSON_START = re.compile(r"""\[?\s*\{\s*(["']\w+["']\s*:|$)""")
_EXPECTED = 'expected a JSON object with one of "prompt", "messages" and "turns", such as {"prompt": "Hello"}'


class _Record(msgspec.Struct):
    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None
    turns: list[str] | None = None
    task: str | int | None = None
    category: str | int | None = None


@dataclass(frozen=True)
class Question:
    task: str
    content: str | list[dict[str, Any]]  # text, or chat messages
    place: str | None = None  # in a user's file


def read_questions(path: Path) -> list[Question]:
    try:
        with path.open("rb") as file:
            # Files that were joined keep their byte order marks.
            lines = [line.replace("\ufeff", "").strip() for line in read_lines(file, str(path))]
    except OSError as error:
        raise ForedraftError(f"Cannot read {path}: {error.strerror}. Check the path given to `--prompts`.") from None
    check_no_trailing_comma(lines, str(path))
    filled = {f"Line {number} of {path}": line for number, line in enumerate(lines, 1) if line}
    if (items := _whole_json(lines)) is not None:
        questions = [_question(item, f"Item {number} of {path}") for number, item in enumerate(items, 1)]
    elif path.suffix.lower() in _JSON_SUFFIXES or any(map(_JSON_START.match, lines)):
        questions = [_question(line.encode(), place) for place, line in filled.items()]
    else:
        questions = [Question("prompts", line, place) for place, line in filled.items()]
    if not questions:
        raise ForedraftError(f"{path} holds no prompts. Write one on each line, as text or as a JSON object.")
    return questions


def framed(question: Question, has_template: bool, raw: bool, system: str | None) -> str | list[dict[str, Any]]:
    """Return a question's prompt. Text becomes a chat if there is a template or a `system` message, unless `raw`."""
    prompt = question.content
    if isinstance(prompt, str) and not raw and (system is not None or has_template):
        prompt = [{"role": "user", "content": prompt}]
    if isinstance(prompt, list) and system is not None and prompt[0].get("role") != "system":
        prompt = [{"role": "system", "content": system}, *prompt]
    return prompt


def _whole_json(lines: list[str]) -> list[bytes] | None:
    """The items of a file that is one JSON array, or one object over several lines."""
    text = "\n".join(lines).strip()
    try:
        if text.startswith("{") and "\n" in text:
            return [bytes(msgspec.json.decode(text, type=msgspec.Raw))]
        return list(map(bytes, msgspec.json.decode(text, type=list[msgspec.Raw])))
    except (msgspec.DecodeError, RecursionError):
        return None


def _question(source: bytes, place: str) -> Question:
    try:
        record = msgspec.json.decode(source, type=_Record | str)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ForedraftError(f"{place} is not valid ({error}): {_EXPECTED}.") from None
    record = _Record(prompt=record) if isinstance(record, str) else record
    messages = record.messages or []
    while messages and messages[-1].get("role") == "assistant":  # a data set's own answer
        messages.pop()
    content = messages or record.prompt or next(iter(record.turns or ()), None)
    if not content or (isinstance(content, str) and not content.strip()):
        raise ForedraftError(f"{place} has no prompt: {_EXPECTED}.")
    task = next((name for name in (record.task, record.category) if name not in (None, "")), "prompts")
    return Question(str(task), content, place)
