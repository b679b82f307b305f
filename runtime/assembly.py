"""Wiring a bundle's models and drafters into a scheduler."""

from collections.abc import Callable, Mapping
from functools import partial

from ..engines.backend import Backend
from ..engines.bundle.held_file import open_table
from ..engines.bundle.reader import Bundle
from .decoding.draft import NeuralDrafter
from .decoding.head_runner import HeadRunner
from .decoding.model_runner import ModelRunner
from .drafters.cross_tokenizer import CrossTokenizerDrafter
from .drafters.draft_model import ModelDrafter
from .drafters.heads import HEAD_DRAFTERS
from .drafters.lookup import LookupDrafter
from .drafters.recycle import RecycleDrafter
from .drafters.warm_table import read_warm_table
from .scheduling.prefix_cache import CacheBudget
from .scheduling.scheduler import Scheduler
from .scheduling.sequence_slot import SequenceSlot
from .scheduling.stored_prompt import PromptStore
from .speculation.lessons import Lessons
from .speculation.proposer import Proposer
from .text.tokenizer import Tokenizer

WrapHead = Callable[[NeuralDrafter], NeuralDrafter]


def assemble(
    bundle: Bundle,
    tokenizer: Tokenizer,
    models: Mapping[str, Backend],
    budget: CacheBudget,
    store: PromptStore | None,
    wrap_head: WrapHead | None,
) -> Scheduler:
    limits = models["target"].limits
    draft = bundle.manifest.draft
    name = bundle.manifest.warm_table
    warm = read_warm_table(bundle.read_text(name), limits.vocabulary, str(bundle.folder / name)) if name else None
    lessons = Lessons(partial(RecycleDrafter, warm))
    head = bundle.manifest.head
    table = open_table(bundle.folder, draft) if draft and head and head.candidates else None
    translated = None
    if draft and draft.tokenizer:
        theirs = Tokenizer(bundle.read_text(draft.tokenizer), f"the draft in {bundle.folder}")
        translated = CrossTokenizerDrafter(ModelRunner(models["draft"], "draft"), theirs, tokenizer, limits.vocabulary)

    def open_draft(seq_id: int) -> tuple[ModelRunner, NeuralDrafter]:
        if head:
            head_runner = HeadRunner(models["draft"], "draft", seq_id)
            drafter = HEAD_DRAFTERS[head.kind](head_runner, head, table)
            return head_runner, wrap_head(drafter) if wrap_head else drafter
        runner = ModelRunner(models["draft"], "draft", seq_id)
        return runner, translated.on(runner) if translated else ModelDrafter(runner)

    def open_sequence(seq_id: int) -> SequenceSlot:
        runners = {"target": ModelRunner(models["target"], "target", seq_id)}
        neural = None
        if "draft" in models:
            runners["draft"], neural = open_draft(seq_id)
        return SequenceSlot(seq_id, models, runners, Proposer(LookupDrafter(), neural, limits, lessons), store)

    return Scheduler(models, open_sequence, budget)
