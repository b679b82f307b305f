"""What it costs to draft with a model that has another tokenizer."""

import math
from dataclasses import dataclass

from ..runtime.text.tokenizer import Tokenizer
from .calibration.activations import conversations

_SLACK = 1.25  # other text may take the draft more tokens than the sample does


@dataclass(frozen=True)
class Translation:
    """As measured on the built-in conversations."""

    shared: float  # of the target's tokens, the share that the draft also has
    ratio: float  # the draft's tokens for each of the target's

    def draft_context(self, context: int) -> int:
        """What holds the text that the target's `context` does."""
        return max(math.ceil(context * self.ratio * _SLACK), context)

    def note(self, draft: str, draft_context: int, context: int) -> str:
        reach = int(draft_context / self.ratio)
        return (
            f"Note: {draft} has another tokenizer than the target, so its guesses are translated through text. The "
            "output is unchanged, but drafting gains less than with a shared tokenizer. On sample English and code, "
            f"it has a token for {self.shared:.0%} of the target's tokens, and mostly misses the rest. It reads "
            f"{self.ratio:.2f} tokens for each of the target's."
            + (f" It stops guessing after about {reach} tokens of prompt and output." if reach < context else "")
        )


def measure_translation(target: Tokenizer, draft: Tokenizer) -> Translation:
    sample = "\n\n".join(turn for turns in conversations() for turn in turns)
    ours, theirs = (tokenizer.encode(sample, add_special_tokens=False) or [0] for tokenizer in (target, draft))
    pieces = target.pieces()
    known = set(draft.pieces()) - {""}
    return Translation(sum(pieces[token] in known for token in ours) / len(ours), len(theirs) / len(ours))
