"""The user's prompts as the target reads them, and the order in which it answers them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...engines.progress import Announce
from ...errors import ForedraftError
from ...runtime.options import parse_options
from ...runtime.text.chat_template import ChatTemplate
from ...runtime.text.prompt_limits import ANY_CONTEXT
from ...runtime.text.prompts import PromptEncoder
from ...runtime.text.questions import Question, framed
from ..checkpoint.tokenizer_files import TextFiles
from ..layers.basic import Shape
from .settings import DistillSettings

_LONGEST = 2048  # tokens of a prompt
_LEAST_ANSWER = 8
_HELD_OUT_SHARE = 20  # one prompt in so many
_MOST_HELD_OUT = 200
_ROUNDS = 8  # the most answers to one prompt
_MOST_ROWS = 256


class Asked(NamedTuple):
    ids: list[int]
    held_out: bool


def read_prompts(
    questions: Sequence[Question], settings: DistillSettings, text: TextFiles, shape: Shape, announce: Announce
) -> list[Asked]:
    """Each once, shortest first."""
    sources = {name: text.contents[file] for name, file in text.settings.chat_templates.items()}
    template = ChatTemplate(sources, text.settings.special_tokens)
    encoder = PromptEncoder(text.tokenizer, template, text.settings, shape.vocabulary)
    options = parse_options({}, text.settings.sampling)
    found = set()
    for question in questions:
        prompt = framed(question, "default" in sources, settings.raw, settings.system)
        try:
            found.add(tuple(encoder.encode(prompt, options, ANY_CONTEXT).ids))
        except ForedraftError as error:
            raise ForedraftError(f"{question.place} can't be used. {error}") from None
    longest = min(_LONGEST, shape.max_positions - _LEAST_ANSWER)
    fitting = sorted((ids for ids in found if len(ids) <= longest), key=lambda ids: (len(ids), ids))
    if len(fitting) < 2:
        raise ForedraftError(
            f"{settings.prompts} has {len(fitting)} different prompt(s) of up to {longest} tokens, and distilling "
            "needs one to train on and one to hold out. Add some: a few thousand give a good drafter."
        )
    if len(fitting) < len(found):
        announce(f"Note: {len(found) - len(fitting)} prompt(s) of more than {longest} tokens are left out.")
    count = min(max(len(fitting) // _HELD_OUT_SHARE, 1), _MOST_HELD_OUT)
    held = {(2 * index + 1) * len(fitting) // (2 * count) for index in range(count)}  # of every length
    return [Asked(list(ids), index in held) for index, ids in enumerate(fitting)]


def plan_batches(prompts: Sequence[Asked], answer: int, tokens: int) -> Iterator[list[Asked]]:
    """Of similar lengths, and at most `tokens` with their answers. Wherever time ends, all lengths have had a turn.

    Few prompts are answered several times each, but for those that are held out.
    """
    for done in range(_ROUNDS):
        batches: list[list[Asked]] = [[]]
        for prompt in prompts if not done else (each for each in prompts if not each.held_out):
            rows = len(batches[-1]) + 1
            if rows > 1 and (rows > _MOST_ROWS or rows * (len(prompt.ids) + answer) > tokens):
                batches.append([])
            batches[-1].append(prompt)
        # Golden-ratio steps spread evenly however few are taken.
        yield from (batches[index] for index in sorted(range(len(batches)), key=lambda n: (n * 0.618034) % 1))
