"""Which drafters a call's options name, and whether the bundle has them."""

import msgspec

from ...errors import OptionError
from ..options import NEURAL_SOURCES, Options

_NEEDS = {"model": "a draft model", "head": "a Medusa, EAGLE-3, DFlash or DSpark drafter"}


def checked_speculation(options: Options, neural: str | None, widest_pass: int) -> Options:
    """Check the speculation options against the bundle, and return the options as they will be carried out.

    `neural` is the name of the bundle's neural drafter. Raises `OptionError` for what the bundle can't do.
    """
    if options.speculate in NEURAL_SOURCES and options.speculate != neural:
        has = "none. Export it again with `--draft`"
        if neural:
            has = f"{_NEEDS[neural]}. Use speculate={neural!r}"
        raise OptionError(
            "speculate",
            f"speculate={options.speculate!r} needs {_NEEDS[options.speculate]}, and this bundle has {has}, or "
            "leave speculate at 'auto'.",
        )
    longest = widest_pass - 1
    if (options.draft_tokens or 0) > longest:
        raise OptionError(
            "draft_tokens",
            f"draft_tokens={options.draft_tokens} is more than one pass can verify: use {longest} or fewer.",
        )
    draws_guesses = neural is not None and options.speculate in ("auto", neural)
    if options.accept == "rejection" and not draws_guesses:
        # Where nothing is drawn, the two rules accept with the same probability, and this one takes trees.
        return msgspec.structs.replace(options, accept="exact")
    return options
