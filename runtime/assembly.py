"""Putting a bundle's models, drafters and lanes together."""

from collections.abc import Mapping

from ..engines.backend import Backend
from ..engines.bundle.reader import Bundle
from .decoding.draft import CostlyDrafter, Drafter
from .decoding.model_runner import CachedModel
from .drafters.cross_tokenizer import TranslatedDrafter
from .drafters.draft_model import ModelDrafter
from .drafters.heads import HEAD_DRAFTERS
from .drafters.lookup import LookupDrafter
from .drafters.recycle import RecycleDrafter
from .scheduling.dispatcher import Dispatcher
from .scheduling.scheduler import Pool
from .scheduling.sequence_slot import Lane
from .speculation.proposer import Experience
from .speculation.verify_cost import Load
from .text.tokenizer import Tokenizer


def assemble(
    bundle: Bundle, tokenizer: Tokenizer, models: Mapping[str, Backend], cache_tokens: int, max_queue: int
) -> Dispatcher:
    limits, draft = models["target"].limits, bundle.manifest.draft
    experience, recycle = Experience(Load(limits.widest_pass)), RecycleDrafter()
    translated = None
    if draft and draft.tokenizer:
        theirs = Tokenizer(bundle.read_text(draft.tokenizer), f"the draft in {bundle.folder}")
        translated = TranslatedDrafter(CachedModel(models["draft"], "draft"), theirs, tokenizer, limits.vocabulary)

    def draft_with(model: CachedModel) -> CostlyDrafter:
        if head := bundle.manifest.head:
            return HEAD_DRAFTERS[head.kind](model, head)
        return translated.on(model) if translated else ModelDrafter(model)

    def open_lane(index: int) -> Lane:
        drafters: dict[str, Drafter] = {"lookup": LookupDrafter(), "recycle": recycle}
        return Lane(index, models, drafters, draft_with, experience)

    return Dispatcher(Pool(models["target"], open_lane, cache_tokens), experience.load, max_queue)
