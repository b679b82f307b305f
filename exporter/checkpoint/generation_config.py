"""Reading a checkpoint's defaults for generation, as transformers' `generate` applies them."""

from typing import Annotated, Any

import msgspec

from ...engines.bundle.manifest import BanRules, GenerationDefaults, SamplingDefaults
from ...errors import ForedraftError
from .reader import Checkpoint
from .tokenizer_config import source_of

CONFIG = "generation_config.json"

_DEFAULT_TOP_K = 50
_DEFAULT_MAX_LENGTH = 20  # which old versions of transformers wrote into every config
# Settings that would change the text, each with the value that asks for nothing. So does None.
_UNIMPLEMENTED = {
    "num_beams": 1,
    "penalty_alpha": 0,
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "token_healing": False,
    **dict.fromkeys(("sequence_bias", "force_words_ids", "constraints"), ()),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty")),
    **dict.fromkeys(("dola_layers", "watermarking_config", "max_time")),
}
_UNIMPLEMENTED_FILTERS = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}

_Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]
_Stop = Annotated[str, msgspec.Meta(min_length=1)]


class _Config(msgspec.Struct):
    do_sample: bool = False
    repetition_penalty: Annotated[float, msgspec.Meta(ge=1e-6, le=1e6)] = 1.0
    stop_strings: _Stop | tuple[_Stop, ...] = ()
    max_new_tokens: _Count | None = None
    max_length: _Count = _DEFAULT_MAX_LENGTH
    min_new_tokens: _Count = 0
    min_length: _Count = 0
    no_repeat_ngram_size: _Count = 0
    bad_words_ids: tuple[Annotated[tuple[_Count, ...], msgspec.Meta(min_length=1)], ...] = ()
    suppress_tokens: tuple[_Count, ...] = ()
    begin_suppress_tokens: tuple[_Count, ...] = ()


class _Sampling(msgspec.Struct):
    temperature: Annotated[float, msgspec.Meta(ge=0, le=1e9)] = 1.0
    top_k: Annotated[int, msgspec.Meta(ge=-1, lt=1 << 62)] = _DEFAULT_TOP_K  # -1 is another spelling of "no limit"
    top_p: Annotated[float, msgspec.Meta(ge=0, le=1)] = 1.0
    min_p: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.0


def read_defaults(checkpoint: Checkpoint, end_tokens: tuple[int, ...]) -> tuple[SamplingDefaults, GenerationDefaults]:
    """A checkpoint from before generation_config.json has them in its config.json."""
    files = source_of(checkpoint, CONFIG)
    name = CONFIG if files.has(CONFIG) else "config.json"
    given = {key: value for key, value in files.read_json(name).items() if value is not None}
    config = files.parse(name, _Config, given)
    _refuse(checkpoint, name, given, _UNIMPLEMENTED | (_UNIMPLEMENTED_FILTERS if config.do_sample else {}))

    sampling = SamplingDefaults()
    if config.do_sample:
        read = files.parse(name, _Sampling, given)
        sampling = SamplingDefaults(read.temperature, max(read.top_k, 0), read.top_p, read.min_p)

    words = [word for word in config.bad_words_ids if len(word) > 1 or word[0] not in end_tokens]
    bans = BanRules(
        sequences=(*words, *((token,) for token in config.suppress_tokens)),
        at_start=config.begin_suppress_tokens,
        no_repeat_ngram_size=config.no_repeat_ngram_size,
        min_new_tokens=config.min_new_tokens,
        min_length=config.min_length,
    )
    return sampling, GenerationDefaults(
        repetition_penalty=config.repetition_penalty,
        stop=(config.stop_strings,) if isinstance(config.stop_strings, str) else config.stop_strings,
        max_tokens=config.max_new_tokens,
        max_length=None if config.max_length == _DEFAULT_MAX_LENGTH else config.max_length,
        bans=None if bans == BanRules() else bans,
    )


def _refuse(checkpoint: Checkpoint, name: str, given: dict[str, Any], idle_values: dict[str, Any]) -> None:
    for setting, idle in idle_values.items():
        if given.get(setting, idle) not in (idle, [], {}):
            raise ForedraftError(
                f"Cannot export {checkpoint.source}: {setting}={str(given[setting])[:60]} in its {name} is not "
                "implemented. Remove it, or run `foredraft export` with `--ignore-generation-config`."
            )
