"""What to export next when a target is wrong in its precision."""

from dataclasses import replace

from ...errors import ForedraftError
from ..errors import PrecisionError
from ..settings import EXPORT_BACKENDS, ExportSettings

_SHARP = 5.0  # a spread of scores, which about one layer in ten of SmolLM2 passes
# The precisions to try after each one fails. The first that the backend has is taken.
_FINER = {"int4": ("int6", "int8"), "int6": ("fp32",), "int8": ("fp16", "fp32"), "fp16": ("fp32",)}
_WIDER = ("bf16", "fp32")  # to try after an overflow. On a GPU, all the others compute in float16


def next_attempt(failed: ExportSettings, fault: PrecisionError) -> tuple[ExportSettings, str]:
    """Returns the settings to try after `fault`, and a phrase that describes them to the user.

    Raises ForedraftError if nothing is left to try. Errors cost most in queries and keys, and the more so the further
    attention's scores spread: a slight error then moves it to another token. So those are the first to stay in floats.
    """
    if fault.precision.startswith("int") and not fault.overflowed:
        for spread in (_SHARP, 0.0):
            if any(spread <= each < failed.floats_from_spread for each in fault.score_spreads):
                layers = sum(spread <= each for each in fault.score_spreads)
                words = f"with the queries, keys and values of {layers} of {len(fault.score_spreads)} layers in floats"
                return replace(failed, floats_from_spread=spread), words
    for precision in _WIDER if fault.overflowed else _FINER.get(fault.precision, ()):
        if precision in EXPORT_BACKENDS[failed.backend] and fault.precision != "fp32":
            finer = replace(failed, precision=precision, floats_from_spread=ExportSettings.floats_from_spread)
            return finer, f"in {precision}"
    raise ForedraftError(f"{fault} No precision is finer. Check the checkpoint's weights, or fetch it again.")
