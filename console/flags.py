"""The kinds of value that the commands take, and the flags that several of them share."""

import json
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, get_args

import click

from ..engines.registry import BACKENDS, PRECISIONS
from ..exporter.distill.settings import KINDS, DistillSettings
from ..exporter.settings import DEFAULT_CONTEXT, EXPORT_BACKENDS, ExportSettings
from ..runtime.diagnostics.bench.run import DEFAULT_TOKENS
from ..runtime.options import Speculate
from ..runtime.server.stderr_log import LOG_LEVELS
from ..runtime.text.prompt_files import read_prompt

_Command = TypeVar("_Command", bound=Callable[..., None])
_Flag = Callable[[Any], Any]


class _Json(click.ParamType):  # type: ignore[type-arg]
    """JSON given in place, or as @FILE."""

    name = "json"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return json.loads(Path(value[1:]).read_bytes() if value.startswith("@") else value)
        except (OSError, ValueError, RecursionError) as error:
            self.fail(f"{error}. Give JSON, or @FILE to read it from a file.", param, ctx)


class _Text(click.ParamType):  # type: ignore[type-arg]
    """Text given in place, or as @FILE."""

    name = "text"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        if not value.startswith("@"):
            return value
        try:
            with Path(value[1:]).open("rb") as file:
                return read_prompt(file, value[1:])
        except (OSError, ValueError) as error:
            self.fail(f"{error}. Give text, or @FILE to read it from a file.", param, ctx)


class Capabilities(click.ParamType):  # type: ignore[type-arg]
    """Compute capabilities, as in 86,89. NVIDIA also writes them 8.6 and sm_86."""

    name = "sm"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> list[int]:
        parts = [re.fullmatch(r"(?:sm_?)?(\d{1,2})\.?(\d)", part.strip(), re.I | re.A) for part in value.split(",")]
        if not all(parts):
            self.fail(f"{value!r} is not a list of compute capabilities, such as 86,89.", param, ctx)
        return [int(part[1] + part[2]) for part in parts if part]


class Size(click.ParamType):  # type: ignore[type-arg]
    """Bytes, as in 4GB, 3.5 GiB or 800M."""

    name = "size"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> int:
        size = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([kmgt])(i?)b?|b)", value.strip().lower(), re.A)
        if not size:
            self.fail(f"{value!r} is not a size with its unit, such as 4GB, 3.5GiB or 800MB.", param, ctx)
        return int(float(size[1]) * (1024 if size[3] else 1000) ** " kmgt".index(size[2] or " "))


class _Minutes(click.FloatRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not math.isfinite(minutes := super().convert(value, param, ctx)):
            self.fail(f"{value!r} is not a number of minutes.", param, ctx)
        return minutes


def _none_if_empty(ctx: click.Context, param: click.Parameter, value: tuple[str, ...]) -> tuple[str, ...] | None:
    """Turns a repeatable flag that was left out into None, so that it takes the bundle's default."""
    return value or None


def _together(*flags: _Flag) -> Callable[[_Command], _Command]:
    def add(command: _Command) -> _Command:
        for flag in reversed(flags):
            command = flag(command)
        return command

    return add


# The options whose text can show in a prompt, a guess or an answer.
TEXT_OPTIONS = ("tools", "template_variables", "json_schema", "regex", "choices", "prediction")
SOURCES = click.Choice(get_args(Speculate))

as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
draft = click.option(
    "--draft",
    metavar="DRAFT",
    help="A smaller model, a drafter for the target, `mtp` or `none`.  [default: its own MTP head, if any]",
)
raw = click.option("--raw", is_flag=True, help="Continue the prompt as it is, with no chat template.")
prompts = click.option(
    "--prompts", metavar="FILE", type=Path, help="Text, a prompt a line, or JSON Lines.  [default: built in]"
)
answer_length = click.option(
    "--max-tokens", type=click.IntRange(min=2), default=DEFAULT_TOKENS, show_default=True, help="New tokens at most."
)
_system = click.option("--system", type=_Text(), help="A system message to start with, or @FILE.")
_revision = click.option("--revision", help="The target's branch, tag or commit on the Hub.  [default: main]")
_adapter = click.option("--adapter", metavar="LORA", help="A PEFT LoRA adapter to merge into the target.")
threads = click.option("--threads", type=click.IntRange(min=1), help="[default: the physical cores]")
device = _together(
    click.option("--backend", type=click.Choice(list(BACKENDS)), help="[default: the bundle's]"), threads
)
context = click.option(
    "--context", type=click.IntRange(min=2), help="Tokens of prompt and output together.  [default: the bundle's]"
)
prompt_cache = _together(
    click.option("--prompt-cache", metavar="FOLDER", type=Path, help="Keep prompts' KV caches here, across restarts."),
    click.option(
        "--prompt-cache-size", "prompt_cache_bytes", type=Size(), help="[default: 10GB, or half of the free disk]"
    ),
)
# The generation options that choose no drafter, acceptance rule or length.
sampling = _together(
    _system,
    click.option("--temperature", type=float, help="0 is greedy.  [default: the checkpoint's, else 0]"),
    click.option("--top-k", type=int, help="Sample from the K likeliest tokens; 0 for all."),
    click.option("--top-p", type=float, help="Sample from the likeliest tokens that hold this much probability."),
    click.option("--min-p", type=float, help="Drop tokens less likely than this share of the likeliest."),
    click.option("--repetition-penalty", type=float, help="Above 1, discourages tokens of the prompt and output."),
    click.option("--presence-penalty", type=float, help="Subtracted from the logit of each token in the output."),
    click.option("--frequency-penalty", type=float, help="Subtracted once for each time a token was output."),
    click.option("--logit-bias", type=_Json(), help="Added to logits: a JSON object by token id, or @FILE."),
    click.option("--min-tokens", type=int, help="New tokens before the output may end."),
    click.option("--ignore-eos", is_flag=True, help="Go on past the model's end tokens."),
    click.option("--stop-token-ids", type=_Json(), help="Further end tokens: a JSON list of ids."),
    click.option("--seed", type=int, help="Makes sampling repeatable."),
    click.option("--stop", multiple=True, callback=_none_if_empty, help="End before this text. May be repeated."),
    click.option("--draft-tokens", type=int, help="Tokens to draft a step.  [default: chosen at each step]"),
    click.option("--tools", type=_Json(), help="Tools for the chat template: a JSON list, or @FILE."),
    click.option("--template-variables", type=_Json(), help="For the chat template: a JSON object, or @FILE."),
    click.option("--json-schema", type=_Json(), help="A schema that the output conforms to: JSON, or @FILE."),
    click.option("--regex", help="A regular expression that the whole output matches."),
    click.option("--choices", type=_Json(), help="The texts that the output may be: a JSON list, or @FILE."),
    click.option("--prediction", type=_Text(), help="Text that the answer should resemble, or @FILE."),
    click.option("--allow-special-tokens", is_flag=True, help="Let a message spell control tokens."),
)
generation = _together(
    draft,
    click.option("--max-tokens", type=int, help="New tokens at most.  [default: until the model stops]"),
    click.option("--speculate", type=SOURCES, help="What drafts.  [default: auto]"),
    click.option("--accept", metavar="RULE", help="exact or rejection; lossy: top-k:N or typical.  [default: exact]"),
    sampling,
    click.option("--logprobs", type=int, help="Alternatives to report for each token, in `run --json`."),
    click.option("--prompt-logprobs", type=int, help="The same for the prompt's tokens."),
    click.option("--continue-final-message", is_flag=True, help="Leave the last message open, for the model to go on."),
    click.option("--separate-reasoning", is_flag=True, help="Show the model's reasoning apart, on standard error."),
    click.option("--cache-salt", help="Share cached prefixes only with calls that have the same salt."),
    context,
    prompt_cache,
    device,
)
exporting = _together(
    click.option("-o", "--output", required=True, metavar="BUNDLE", type=Path, help="The folder to write."),
    click.option(
        "--backend", type=click.Choice(list(EXPORT_BACKENDS)), default=ExportSettings.backend, show_default=True
    ),
    click.option(
        "--precision",
        type=click.Choice(PRECISIONS),
        help="[default: int6 on cpu, fp16 on TensorRT, else int8; a quantized model's own; Optimum's fp32]",
    ),
    click.option(
        "--draft-vocabulary",
        type=click.IntRange(min=256),
        default=ExportSettings.draft_vocabulary,
        show_default=True,
        help="How many of the commonest tokens the draft can guess.",
    ),
    click.option(
        "--context",
        type=click.IntRange(min=2),
        help="Tokens of prompt and output together.  "
        f"[default: the model's on Foredraft's kernels, else at most {DEFAULT_CONTEXT}]",
    ),
    click.option("--via", type=click.Choice(["optimum"]), help="For an architecture that has no native family."),
    _revision,
    _adapter,
    click.option("--label", help="Your own name for the bundle, which `inspect` shows."),
    click.option("--ignore-generation-config", is_flag=True, help="Take no defaults from it but the end tokens."),
    click.option("--text-only", is_flag=True, help="Leave out the target's image encoder."),
    click.option(
        "--image-tokens",
        type=click.IntRange(min=1),
        help="Scale an image down to at most so many tokens.  [default: the model's; for Qwen, at most 2048]",
    ),
    click.option(
        "--warm/--no-warm", default=True, help="Have the target write some text, for better drafts.  [default: warm]"
    ),
    click.option("--force", is_flag=True, help="Replace a bundle that is already there."),
)
distilling = _together(
    click.option(
        "--prompts",
        metavar="FILE",
        type=Path,
        help="Text, a prompt a line, or JSON Lines.  [default: the target's own]",
    ),
    click.option("-o", "--output", required=True, metavar="FOLDER", type=Path, help="The folder to write."),
    click.option("--kind", type=click.Choice(KINDS), default=DistillSettings.kind, show_default=True),
    click.option(
        "--minutes",
        type=_Minutes(min=0, min_open=True),
        default=DistillSettings.minutes,
        show_default=True,
        help="For answering and training together.",
    ),
    click.option(
        "--disk",
        type=Size(),
        default=f"{DistillSettings.disk // 10**9}GB",
        show_default=True,
        help="The most for the target's hidden states.",
    ),
    click.option(
        "--max-tokens",
        type=click.IntRange(min=8),
        default=DistillSettings.max_tokens,
        show_default=True,
        help="Of an answer.",
    ),
    raw,
    _system,
    _revision,
    _adapter,
    click.option("--force", is_flag=True, help="Start over, and replace a drafter that is already there."),
)
serving = _together(
    click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on."),
    click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 takes a free one."),
    click.option(
        "--api-key",
        "api_keys",
        multiple=True,
        envvar="FOREDRAFT_API_KEY",
        show_envvar=True,
        help="What a client must send as a bearer. Repeat it for each client.",
    ),
    click.option("--name", help="The model's name in answers.  [default: the target's]"),
    click.option("--max-batch", type=click.IntRange(min=1), help="Requests run together.  [default: up to 8]"),
    click.option(
        "--max-queue", type=click.IntRange(min=0), default=64, show_default=True, help="Requests that may wait."
    ),
    click.option(
        "--cache-tokens", type=click.IntRange(min=1), help="For all requests together.  [default: by free memory]"
    ),
    prompt_cache,
    click.option(
        "--max-body", type=Size(), help="The largest request.  [default: 1MB; 32MB if the model takes images]"
    ),
    click.option("--replicas", type=click.IntRange(min=1), help="Run this many copies on Ray Serve."),
    click.option(
        "--separate-reasoning/--no-separate-reasoning",
        default=True,
        help="Give reasoning as reasoning_content, or leave it in content.  [default: separate]",
    ),
    click.option("--cors-origin", "cors_origins", multiple=True, help="Whose web pages may call it. May be repeated."),
    click.option(
        "--allowed-host", "allowed_hosts", multiple=True, help="A further name that it answers to. May be repeated."
    ),
    click.option("--log-level", type=click.Choice(LOG_LEVELS, case_sensitive=False), default="info", show_default=True),
)
