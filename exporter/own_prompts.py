"""Prompts that a target writes for itself, so that it can be run on typical text without any data set.

Left alone, a small model writes the same few questions again and again. So each prompt starts from an opening that is
drawn at random: the first words of a task, and a word from the model's own vocabulary. The target continues that as if
it were the user. A model with no chat template continues it as plain text.
"""

import random
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ..errors import ForedraftError
from ..runtime.text.questions import Question
from ..runtime.text.tokenizer import Tokenizer

TEMPERATURE = 0.9  # at which a prompt is written
TOP_K = 40

_WORD = re.compile(r" (?:[^\W\d_]{5,})")
_LAST_SENTENCE_END = re.compile(r".*[.?!]", re.S)
_CHOICE = re.compile(r"<([^<>]*)>")


class _Task(NamedTuple):
    """One kind of prompt, with the templates from which its openings are drawn.

    In a template, <a|b> is a random choice, WORD a word of the vocabulary, NAME a name and NUMBER a number.
    """

    name: str
    weight: int
    openings: tuple[str, ...]  # one of which the target continues
    tokens: tuple[int, int]  # the fewest and the most that it adds
    stops: str  # it stops after a token that has one of these characters
    frames: tuple[str, ...] = ("TEXT",)  # one of which makes a prompt of that TEXT


_NAMES = "<Ada|Ben|Carla|David|Emma|Femi|Grace|Hugo|James|Kim|Lisa|Maria|Mark|Noah|Priya|Sam|Sarah|Tom|Wei|Yusuf>"
_LANGUAGES = "<French|German|Spanish|Italian|Portuguese|Dutch>"
_CODE = "<Python|Python|Python|JavaScript|Java|C++|SQL|Bash>"
_ARTICLES = (
    "<London|New York|Paris|Tokyo|Sydney|Chicago|Berlin|Toronto> - <A|The|Police said|Officials say the> WORD",
    "NAME <Baker|Chen|Diaz|Evans|Khan|Miller|Novak>, NUMBER, <said on Monday|was|has been|told reporters|won the>",
    "<Last week|On Friday|Yesterday|This season|Two years ago>, <the|a|scientists|the government|the team> WORD",
    "In <18|19|19|20><0|1><0|2|4|5|7|9>, <the|a> WORD",
    "<The|The history of|According to a new study,|The first|The film|The city of> WORD",
)
_TASKS = (
    _Task(
        "question",
        4,
        (
            "<What is|What are the|How does|How do I|Why is|Why do|When did the|Who was the|Where is the> WORD",
            "<Who|Which|When|Where|What|How many> <won|wrote|played|invented|built|was the first|is the largest>",
            "<Explain|Describe|Compare|Discuss|List some|Tell me about|Give me advice on> WORD",
            "<What|How|Why|Can you|I|I'm|My|Is|Please>",
        ),
        (3, 32),
        "?\n",
    ),
    _Task(
        "writing",
        3,
        (
            "<Write|Draft|Compose> <a story|an email|a poem|a blog post|an essay|a letter|a news report> about WORD",
            "<Imagine|Pretend|Suppose> <you are|that you are|you work as> <a|the> WORD",
            "<Create|Suggest|Outline> <a plan|five ideas|a lesson|a table|a guide> for WORD",
        ),
        (2, 24),
        ".?\n",
    ),
    _Task(
        "maths",
        3,
        (
            "NAME <has|buys|bought|sells|makes|earns|needs|spends|reads|runs> NUMBER",
            "<A shop sells|A farmer has|A class has|A train travels|A box holds|There are|A recipe needs> NUMBER",
            "<Solve|Find x if|If> NUMBER<x +|x -| times>",
        ),
        (16, 64),
        "?",
        ("TEXT", "TEXT", "TEXT <Think step by step.|Show your work.|What is the total?>"),
    ),
    _Task(
        "code",
        2,
        (
            f"<Write|Implement|Create> a {_CODE} <function|program|class|script> <that|to|which takes>",
            f"<How do I|In {_CODE}, how can I|Using {_CODE},> <sort|parse|find|count|read|convert|remove|merge>",
        ),
        (6, 40),
        ".?\n",
    ),
    _Task(
        "translation",
        2,
        (
            "<Die|Der|Das|Wir haben|Es ist|Nach dem|Ich habe|Im Jahr|Er sagte, dass>",
            "<Le|Les|Nous avons|Il y a|Je suis|El|Los|Hay un|Questo è|Não é>",
        ),
        (8, 40),
        ".?!\n",
        ("Translate <this |the following |>into English:< |\n>TEXT", "What does this mean in English?\nTEXT"),
    ),
    _Task(
        "rewriting",
        1,
        _ARTICLES,
        (8, 40),
        ".\n",
        (f"Translate into {_LANGUAGES}: TEXT", "<Rewrite|Correct|Simplify|Expand on> this sentence: TEXT"),
    ),
    _Task(
        "summary",
        2,
        _ARTICLES,
        (64, 160),
        "\n",
        (
            "<Summarize|Give a summary of|Briefly sum up|List the key points of> <this|the text>:< |\n\n>TEXT",
            "TEXT\n\n<Summarize the above.|What are the main points?|Write a short summary.>",
        ),
    ),
    _Task(
        "passage",
        2,
        _ARTICLES,
        (48, 128),
        "\n",
        (
            "TEXT\n<|\n|Question: ><Who is this about|What happened|When was that|Where was it|Why does it matter>?",
            "<Read this and say who is involved|Extract the facts from this text|Is this good or bad news>:\n\nTEXT",
        ),
    ),
)


@dataclass(frozen=True)
class Opening:
    """The start of one prompt, and how the target is to continue it."""

    task: str
    text: str
    frame: str
    ids: list[int]  # `text`, in a user's turn that is left open
    min_tokens: int  # before which neither an end token nor one of `stop_tokens` may be drawn
    max_tokens: int
    stop_tokens: frozenset[int]


class PromptWriter:
    """Draws openings for a target to continue, and turns its continuations into prompts.

    It runs no model, so that a caller can continue many openings in one batch.
    """

    def __init__(self, tokenizer: Tokenizer, tokenize: Callable[..., list[int]], context: int, seed: int = 0) -> None:
        """`tokenize` works like `Generator.tokenize`. A prompt aims to leave half of the `context` for its answer."""
        self._tokenizer = tokenizer
        self._tokenize = tokenize
        self._context = context
        self._seed = seed
        pieces = tokenizer.pieces()
        self._words = [piece[1:] for piece in pieces if _WORD.fullmatch(piece)] or ["things"]
        self._stop_tokens = {
            stops: frozenset(token for token, piece in enumerate(pieces) if not set(stops).isdisjoint(piece))
            for stops in {task.stops for task in _TASKS}
        }

    def opening(self, number: int) -> Opening:
        """Draws a random opening, which is always the same for the same seed and `number`."""
        chance = random.Random(f"{self._seed} {number}")
        (task,) = chance.choices(_TASKS, [task.weight for task in _TASKS])
        text, frame = (self._filled(chance.choice(forms), chance) for forms in (task.openings, task.frames))
        try:
            ids = self._tokenize([{"role": "user", "content": text}], continue_final_message=True)
        except ForedraftError:  # there is no chat template, or it can't leave a turn open
            ids = self._tokenize(text)
        ids = ids[-max(self._context // 2 - 1, 1) :]
        fewest, most = (min(count, max(self._context // 2 - len(ids), 1)) for count in task.tokens)
        return Opening(task.name, text, frame, ids, fewest, most, self._stop_tokens[task.stops])

    def question(self, opening: Opening, written: list[int]) -> Question:
        """Returns the prompt made of `opening` and `written`, the target's continuation of it.

        If the token limit cut the last sentence short, that sentence is dropped, unless it is the only one.
        """
        last = opening.ids[-1:]  # a decoder may drop the space at the start of a text
        added = self._tokenizer.decode(last + written)[len(self._tokenizer.decode(last)) :]
        if len(written) >= opening.max_tokens and (finished := _LAST_SENTENCE_END.match(added)):
            added = finished[0]
        return Question(opening.task, opening.frame.replace("TEXT", (opening.text + added).strip()))

    def _filled(self, form: str, chance: random.Random) -> str:
        form = form.replace("NAME", _NAMES).replace("NUMBER", str(chance.randint(2, chance.choice((12, 60, 99)))))
        while _CHOICE.search(form):
            form = _CHOICE.sub(lambda found: chance.choice(found[1].split("|")), form)
        # Tokenizers number their pieces from the commonest down, and the rarest are mostly names and fragments.
        return form.replace("WORD", self._words[int(len(self._words) * chance.random() ** 2)])
