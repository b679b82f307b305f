"""The prompts that `bench`, `verify` and `tune` run: the built-in ones, and any question as a bundle's token ids."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.resources import files
from itertools import zip_longest
from pathlib import Path

import msgspec

from ...errors import ForedraftError
from ..text.questions import Question, framed, read_questions
from .instrumented import InstrumentedGenerator


@dataclass(frozen=True)
class Case:
    """A question as one bundle's target reads it."""

    task: str
    ids: list[int]


def built_in_questions() -> list[Question]:
    lines = files(__package__).joinpath("prompts.jsonl").read_bytes()
    records = msgspec.json.Decoder(dict[str, str]).decode_lines(lines)
    return [Question(record["task"], record["prompt"]) for record in records]


def questions_from(path: Path | None) -> list[Question]:
    """Those in the user's file, or without one, the built-in ones."""
    return read_questions(path) if path else built_in_questions()


def tasks_in_turn(questions: Iterable[Question], per_task: int | None = None) -> list[Question]:
    """Each task's first question, then each one's second, and so on."""
    tasks: dict[str, list[Question]] = defaultdict(list)
    for question in questions:
        tasks[question.task].append(question)
    turns = zip_longest(*(task[:per_task] for task in tasks.values()))
    return [question for turn in turns for question in turn if question]


def encode_case(
    generator: InstrumentedGenerator,
    question: Question,
    raw: bool = False,
    system: str | None = None,
    **options: object,
) -> Case:
    """A built-in question is cut to half of a small context."""
    context = generator.pipeline.limits.context
    prompt = framed(question, "default" in generator.bundle.manifest.text.chat_templates, raw, system)
    try:
        ids = generator.encode(prompt, **options)
    except ForedraftError as error:
        raise ForedraftError(f"{question.place or 'A built-in prompt'} can't be used. {error}") from None
    if question.place is None:
        return Case(question.task, ids[-(context // 2) :])
    if len(ids) > context - 2:
        raise ForedraftError(
            f"{question.place} has {len(ids)} tokens, and the context of {context} must hold them and at least two "
            "new ones. Shorten or remove it, or export again with a larger `--context`."
        )
    return Case(question.task, ids)
