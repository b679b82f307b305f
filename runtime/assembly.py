"""Putting a bundle's models, drafters and lanes together."""

from collections.abc import Mapping

from ..engines.backend import Backend
from ..engines.bundle.reader import Bundle
from .decoding.draft import Drafter, NeuralDrafter
from .decoding.model_runner import ModelRunner
from .drafters.cross_tokenizer import CrossTokenizerDrafter
from .drafters.draft_model import ModelDrafter
from .drafters.heads import HEAD_DRAFTERS
from .drafters.lookup import LookupDrafter
from .drafters.recycle import RecycleDrafter
from .scheduling.dispatcher import Dispatcher
from .scheduling.scheduler import Scheduler
from .scheduling.sequence_slot import SequenceSlot
from .speculation.proposer import ProposerStats
from .speculation.verify_cost import VerifyCost
from .text.tokenizer import Tokenizer


def assemble(
    bundle: Bundle, tokenizer: Tokenizer, models: Mapping[str, Backend], cache_tokens: int, max_queue: int
) -> Dispatcher:
    limits, draft = models["target"].limits, bundle.manifest.draft
    experience, recycle = ProposerStats(VerifyCost(limits.widest_pass)), RecycleDrafter()
    translated = None
    if draft and draft.tokenizer:
        theirs = Tokenizer(bundle.read_text(draft.tokenizer), f"the draft in {bundle.folder}")
        translated = CrossTokenizerDrafter(ModelRunner(models["draft"], "draft"), theirs, tokenizer, limits.vocabulary)

    def draft_with(model: ModelRunner) -> NeuralDrafter:
        if head := bundle.manifest.head:
            return HEAD_DRAFTERS[head.kind](model, head)
        return translated.on(model) if translated else ModelDrafter(model)

    def open_sequence(seq_id: int) -> SequenceSlot:
        drafters: dict[str, Drafter] = {"lookup": LookupDrafter(), "recycle": recycle}
        return SequenceSlot(seq_id, models, drafters, draft_with, experience)

    return Dispatcher(Scheduler(models["target"], open_sequence, cache_tokens), experience.verify_cost, max_queue)
