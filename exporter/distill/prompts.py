"""What the target is asked: the user's prompts, or else ones that it writes itself."""

import hashlib
import random
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial

from ...engines.progress import Announce
from ...errors import ForedraftError
from ...runtime.decoding.model_runner import common_prefix
from ...runtime.options import parse_options
from ...runtime.text.chat_template import ChatTemplate
from ...runtime.text.prompt_limits import ANY_CONTEXT
from ...runtime.text.prompts import PromptEncoder
from ...runtime.text.questions import Question, framed, read_questions
from .. import own_prompts
from ..checkpoint.tokenizer_files import TextFiles
from ..layers.basic import Shape
from .answering import Job
from .settings import DistillSettings

_LONGEST = 2048  # tokens of a prompt
_LONGEST_OWN = 320  # beside the template's and the system prompt's
_LEAST_ANSWER = 8
_HELD_OUT_SHARE = 20  # one prompt in so many
_MOST_HELD_OUT = 128
_ROUNDS = 8  # the most answers to one of the user's prompts
_MOST_OWN = 1_000_000
_TEMPERATURE = 0.7  # greedy text repeats itself, and teaches less. Held-out answers are greedy


class Prompts:
    """The prompts of a distillation, as numbered jobs for the teacher. A number is the same job in every run."""

    def __init__(self, settings: DistillSettings, text: TextFiles, shape: Shape, announce: Announce) -> None:
        self._settings = settings
        self._text = text
        sources = {name: text.contents[file] for name, file in text.settings.chat_templates.items()}
        template = ChatTemplate(sources, text.settings.special_tokens)
        self._encoder = PromptEncoder(text.tokenizer, template, text.settings, shape.vocabulary)
        self._has_template = "default" in sources
        # Beyond the short RoPE length, every state would change.
        positions = shape.short_rope_length or shape.max_positions
        self.questions = read_questions(settings.prompts) if settings.prompts else []
        if self.questions:
            self._given = self._fitting(min(_LONGEST, positions - _LEAST_ANSWER), announce)
            longest = len(self._given[-1])
        else:
            self._given = [self._encode(Question("", each, "A prompt of the target's own")) for each in "AB"]
            longest = len(self._given[0]) + _LONGEST_OWN
        # How many tokens all prompts start with, such as those of a system prompt.
        self.shared = common_prefix(min(self._given), max(self._given))
        self.context = min(longest + settings.max_tokens, positions)  # that holds any prompt and its answer
        self.digest = hashlib.sha256(repr(self._given).encode()).hexdigest()
        # Few prompts are answered several times each, but for those that are held out.
        self._held_out = min(max(len(self._given) // _HELD_OUT_SHARE, 1), _MOST_HELD_OUT)
        self.count = len(self._given) * _ROUNDS - self._held_out * (_ROUNDS - 1) if self.questions else _MOST_OWN

    def __str__(self) -> str:
        return f"{len(self._given)} prompts" if self.questions else "prompts of its own"

    def jobs(self, done: Collection[int]) -> Iterator[Job]:
        """Returns the jobs in order, except those whose numbers are in `done`."""
        if self.questions:
            return (job for job in self._given_jobs() if job.number not in done)
        writer = own_prompts.PromptWriter(self._text.tokenizer, self._tokenize, self.context)
        return (self._own_job(writer, number) for number in range(self.count) if number not in done)

    def _given_jobs(self) -> Iterator[Job]:
        """Yields the jobs for the user's prompts, shuffled so that all lengths have had a turn whenever time ends.

        The prompts that are held out are spread over all lengths.
        """
        total, count = len(self._given), self._held_out
        held = [(2 * index + 1) * total // (2 * count) for index in range(count)]
        trained = sorted(set(range(total)) - set(held))
        chance = random.Random(0)
        chance.shuffle(held)
        chance.shuffle(trained)
        order = trained * _ROUNDS
        for place, index in enumerate(held):
            order.insert(place * _HELD_OUT_SHARE, index)
        for number, index in enumerate(order):
            yield self._answering(number, self._given[index], index in held)

    def _own_job(self, writer: own_prompts.PromptWriter, number: int) -> Job:
        opening = writer.opening(number)
        return Job(
            number,
            opening.ids,
            opening.max_tokens,
            own_prompts.TEMPERATURE,
            min_tokens=opening.min_tokens,
            stop_tokens=opening.stop_tokens,
            then=partial(self._answering_own, number, partial(writer.question, opening)),
        )

    def _answering_own(
        self, number: int, question_of: Callable[[list[int]], Question], written: list[int]
    ) -> Job | None:
        """Returns the job that answers a prompt which the target has `written`, or None if the prompt is unusable."""
        try:
            ids = self._encode(question_of(written))
        except ForedraftError:
            return None
        held_out = number % _HELD_OUT_SHARE == 0 and number < _HELD_OUT_SHARE * _MOST_HELD_OUT
        return self._answering(number, ids, held_out) if len(ids) + _LEAST_ANSWER <= self.context else None

    def _answering(self, number: int, ids: list[int], held_out: bool) -> Job:
        max_tokens = min(self._settings.max_tokens, self.context - len(ids))
        return Job(number, ids, max_tokens, 0.0 if held_out else _TEMPERATURE, held_out)

    def _fitting(self, longest: int, announce: Announce) -> list[list[int]]:
        """Returns the tokens of the user's distinct prompts of up to `longest` tokens, shortest first."""
        found = {tuple(self._encode(question)) for question in self.questions}
        fitting = sorted((list(ids) for ids in found if len(ids) <= longest), key=lambda ids: (len(ids), ids))
        if len(fitting) < 2:
            raise ForedraftError(
                f"{self._settings.prompts} has {len(fitting)} different prompt(s) of up to {longest} tokens, and "
                "distilling needs one to train on and one to hold out. Add some, or leave out `--prompts` to have the "
                "target write its own."
            )
        if len(fitting) < len(found):
            announce(f"Note: {len(found) - len(fitting)} prompt(s) of more than {longest} tokens are left out.")
        return fitting

    def _encode(self, question: Question, **options: object) -> list[int]:
        prompt = framed(question, self._has_template, self._settings.raw, self._settings.system)
        given = parse_options(options if isinstance(prompt, list) else {}, self._text.settings.sampling)
        try:
            return self._encoder.encode(prompt, given, ANY_CONTEXT).ids
        except ForedraftError as error:
            raise ForedraftError(f"{question.place} can't be used. {error}") from None

    def _tokenize(self, prompt: str | Sequence[dict[str, str]], **options: object) -> list[int]:
        """Tokenizes an opening for a `PromptWriter`, following `--raw` and `--system` as for any prompt."""
        return self._encode(Question("", prompt if isinstance(prompt, str) else prompt[0]["content"]), **options)
