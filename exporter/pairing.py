"""What it costs to draft with a model that has another tokenizer."""

import math

from .calibration import conversations
from .model import Model
from .text_files import TextFiles

_SLACK = 1.25  # other text may take the draft more tokens than the sample does


def translation_note(target: TextFiles, draft: TextFiles, context: int, model: Model) -> tuple[int, str]:
    """The context that the draft needs for the text that the target's `context` holds, and what to tell the user."""
    sample = "\n\n".join(turn for turns in conversations() for turn in turns)
    ours, theirs = (text.tokenizer.encode(sample, add_special_tokens=False) for text in (target, draft))
    ratio = max(len(theirs), 1) / max(len(ours), 1)
    pieces, known = target.tokenizer.pieces(), set(draft.tokenizer.pieces()) - {""}
    shared = sum(pieces[token] in known for token in ours) / max(len(ours), 1)
    note = (
        f"Note: {model.checkpoint.source} has another tokenizer than the target, so its guesses are translated "
        f"through text. The output is unchanged, but drafting gains less. On sample English and code it has a token "
        f"for {shared:.0%} of the target's tokens, and takes {ratio:.2f} tokens for each."
    )
    if (reach := int(model.max_positions / ratio)) < context:
        note += f" It stops guessing after about {reach} of the target's tokens."
    return min(math.ceil(context * ratio * _SLACK), model.max_positions), note
