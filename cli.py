"""The `foredraft` command: parse, call, print."""

import io
import json
import re
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, get_args

import click

from . import terminal
from .engines.manifest import SamplingDefaults
from .engines.memory import format_bytes
from .engines.registry import BACKENDS
from .engines.trt.backend import NAMES as TENSORRT_BACKENDS
from .engines.trt.build import build_engines
from .errors import ForedraftError
from .exporter.cache import find_bundle, load_exporter
from .exporter.settings import DEFAULT_CONTEXT, DEFAULT_PRECISION, EXPORT_BACKENDS, PRECISIONS, ExportSettings
from .runtime.generator import Generator
from .runtime.inspection import inspect_bundle
from .runtime.options import Accept, Speculate, parse_options
from .runtime.prompt_files import read_lines, read_prompt

_Command = TypeVar("_Command", bound=Callable[..., None])


class _Json(click.ParamType):  # type: ignore[type-arg]
    """JSON given in place, or as @FILE."""

    name = "json"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return json.loads(Path(value[1:]).read_bytes() if value.startswith("@") else value)
        except (OSError, ValueError) as error:
            self.fail(f"{error}. Give JSON, or @FILE to read it from a file.", param, ctx)


class _Capabilities(click.ParamType):  # type: ignore[type-arg]
    """Compute capabilities, as in 86,89. NVIDIA also writes them 8.6 and sm_86."""

    name = "sm"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> list[int]:
        parts = [re.fullmatch(r"(?:sm_?)?(\d{1,2})\.?(\d)", part.strip(), re.I | re.A) for part in value.split(",")]
        if not all(parts):
            self.fail(f"{value!r} is not a list of compute capabilities, such as 86,89.", param, ctx)
        return [int(part[1] + part[2]) for part in parts if part]


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except ForedraftError as error:
            raise click.ClickException(str(error)) from None
        except MemoryError:
            raise click.ClickException("Out of memory. Free some, or use a smaller model or context.") from None
        except BrokenPipeError:
            raise  # click ends quietly when the reader has gone
        except OSError as error:
            raise click.ClickException(f"{error}. Check the path, its permissions and the disk space.") from None


_draft_flag = click.option("--draft", metavar="DRAFT", help="A smaller model, best one with the same tokenizer.")
_GENERATION_FLAGS = (
    _draft_flag,
    click.option("--system", help="A system message to start with."),
    click.option("--max-tokens", type=int, help="New tokens at most.  [default: until the model stops]"),
    click.option("--temperature", type=float, help="0 is greedy.  [default: the checkpoint's, else 0]"),
    click.option("--top-k", type=int, help="Sample from the K likeliest tokens; 0 for all."),
    click.option("--top-p", type=float, help="Sample from the likeliest tokens that hold this much probability."),
    click.option("--min-p", type=float, help="Drop tokens less likely than this share of the likeliest."),
    click.option("--repetition-penalty", type=float, help="Above 1, discourages tokens of the prompt and output."),
    click.option("--presence-penalty", type=float, help="Subtracted from the logit of each token in the output."),
    click.option("--frequency-penalty", type=float, help="Subtracted once for each time a token was output."),
    click.option("--seed", type=int, help="Makes sampling repeatable."),
    click.option("--stop", multiple=True, help="End before this text. May be repeated."),
    click.option("--speculate", type=click.Choice(get_args(Speculate)), help="What drafts.  [default: auto]"),
    click.option("--draft-tokens", type=int, help="Tokens to draft a step.  [default: chosen at each step]"),
    click.option("--accept", type=click.Choice(get_args(Accept)), help="Acceptance rule.  [default: exact]"),
    click.option("--logprobs", type=int, help="Alternatives to report for each token, in `run --json`."),
    click.option("--tools", type=_Json(), help="Tools for the chat template: a JSON list, or @FILE."),
    click.option("--template-variables", type=_Json(), help="For the chat template: a JSON object, or @FILE."),
    click.option("--backend", type=click.Choice(list(BACKENDS)), help="[default: the bundle's]"),
    click.option("--threads", type=click.IntRange(min=1), help="[default: the physical cores]"),
)


def _generation_flags(command: _Command) -> _Command:
    for flag in reversed(_GENERATION_FLAGS):
        command = flag(command)
    return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="foredraft")
def main() -> None:
    """Speculative decoding: the target model's own text, sooner.

    MODEL is a bundle folder, a Hugging Face id or a checkpoint folder. The last two are exported on first
    use, and reused afterwards.
    """
    sys.stdin = sys.stdin or io.TextIOWrapper(io.BytesIO())  # a service manager may have closed it
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a legacy locale can't print all that a model writes


@main.command()
@click.argument("target")
@_draft_flag
@click.option("-o", "--output", required=True, metavar="BUNDLE", type=Path, help="The folder to write.")
@click.option("--backend", type=click.Choice(list(EXPORT_BACKENDS)), default=ExportSettings.backend, show_default=True)
@click.option("--precision", type=click.Choice(PRECISIONS), help=f"[default: {DEFAULT_PRECISION}; fp32 from Optimum]")
@click.option("--draft-precision", type=click.Choice(PRECISIONS), help="[default: the target's; int4 for int8 on cpu]")
@click.option(
    "--draft-vocabulary",
    type=click.IntRange(min=256),
    default=ExportSettings.draft_vocabulary,
    show_default=True,
    help="How many of the commonest tokens the draft can guess.",
)
@click.option(
    "--context",
    type=click.IntRange(min=2),
    help=f"Tokens of prompt and output together.  [default: the model's, at most {DEFAULT_CONTEXT}]",
)
@click.option("--via", type=click.Choice(["optimum"]), help="For an architecture that has no native family.")
@click.option("--revision", help="The target's branch, tag or commit on the Hub.  [default: main]")
@click.option("--draft-revision", help="The draft's.  [default: main]")
@click.option("--force", is_flag=True, help="Replace a bundle that is already there.")
def export(output: Path, force: bool, **settings: Any) -> None:
    """Write a bundle from checkpoints (Hugging Face ids or folders)."""
    for setting in ("precision", "revision"):
        if settings[f"draft_{setting}"] and settings["draft"] is None:
            raise click.UsageError(f"--draft-{setting} needs --draft.")
    export_bundle = load_exporter("Exporting")
    manifest = export_bundle(ExportSettings(**settings), output, force, terminal.progress_bar, terminal.note)
    terminal.note(f"Wrote {output} ({format_bytes(sum(file.size for file in manifest.files.values()))}).")
    if manifest.backend in TENSORRT_BACKENDS:
        terminal.note(f"Next, compile its engines: foredraft build {shlex.quote(str(output))}")


@main.command()
@click.argument("bundle", type=Path)
@click.option(
    "--sm",
    type=_Capabilities(),
    help="Compute capabilities, such as 86,89.  [default: this machine's GPU; without one, 80 and later]",
)
@click.option("--force", is_flag=True, help="Build engines again that are up to date.")
def build(bundle: Path, sm: list[int] | None, force: bool) -> None:
    """Add TensorRT engines to a bundle."""
    for outcome in build_engines(bundle, sm or (), force, terminal.progress_bar):
        record = outcome.record
        state = "built" if outcome.built else "up to date"
        terminal.note(f"The {record.role} engine is {state}: {record.target}, {format_bytes(record.file.size)}.")


@main.command()
@click.argument("model")
@click.argument("prompt", required=False)
@click.option("--raw", is_flag=True, help="Continue the prompt as it is, with no chat template.")
@click.option("--json", "as_json", is_flag=True, help="Print the whole result as one JSON object.")
@_generation_flags
def run(
    model: str,
    prompt: str | None,
    raw: bool,
    as_json: bool,
    draft: str | None,
    system: str | None,
    backend: str | None,
    threads: int | None,
    **options: Any,
) -> None:
    """Answer PROMPT, or the text on standard input."""
    _check_usage(options, logprobs_shown=as_json)
    if raw and system is not None:
        raise click.UsageError("--system needs the chat template, which --raw leaves out.")
    if prompt is None:
        if sys.stdin.isatty():
            raise click.UsageError("Give a PROMPT, or pipe one to standard input.")
        prompt = read_prompt(terminal.piped_input(), "standard input")
    if not prompt:
        raise ForedraftError("The prompt is empty. Give some text as PROMPT or on standard input.")
    given = prompt if raw else [*_opening(system), {"role": "user", "content": prompt}]
    with Generator(_find(model, draft, backend), backend, threads) as generator:
        if as_json:
            terminal.print_json(generator.generate(given, **options))
        else:
            terminal.print_stream(generator.stream(given, **options))


@main.command()
@click.argument("model")
@_generation_flags
def chat(
    model: str,
    draft: str | None,
    system: str | None,
    backend: str | None,
    threads: int | None,
    **options: Any,
) -> None:
    """Hold a conversation in the terminal."""
    _check_usage(options, logprobs_shown=False)
    with Generator(_find(model, draft, backend), backend, threads) as generator:
        messages = _opening(system)
        # A model or an option that can never answer is refused now, not after each message.
        generator.generate([*messages, {"role": "user", "content": "Hi"}], **options | {"max_tokens": 0})
        terminal.note("/clear starts over, Ctrl-C stops an answer, and /exit or Ctrl-D leaves.")
        failed = False
        lines = terminal.typed_lines() if sys.stdin.isatty() else read_lines(terminal.piped_input(), "standard input")
        for line in map(str.strip, lines):
            if line == "/exit":
                break
            if line == "/clear":
                messages = _opening(system)
            elif line:
                asked = [*messages, {"role": "user", "content": line}]
                try:
                    answer = terminal.print_stream(generator.stream(asked, **options))
                    messages = [*asked, {"role": "assistant", "content": answer}]
                except KeyboardInterrupt:
                    terminal.note("[stopped, and left out of the conversation]")
                except ForedraftError as error:
                    terminal.note(f"Error: {error} The conversation is as it was; /clear empties it.")
                    failed = True
    if failed and not sys.stdin.isatty():  # a script has only the exit status to go by
        sys.exit(1)


@main.command()
@click.argument("model")
@_draft_flag
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def inspect(model: str, draft: str | None, as_json: bool) -> None:
    """Show a bundle's contents and memory, and whether it runs here."""
    report = inspect_bundle(_find(model, draft, None))
    (terminal.print_json if as_json else terminal.print_report)(report)


def _find(model: str, draft: str | None, backend: str | None) -> Path:
    return find_bundle(model, draft, backend, terminal.progress_bar, terminal.note)


def _check_usage(options: dict[str, Any], logprobs_shown: bool) -> None:
    """Refuse wrong values before a model takes seconds to load."""
    try:
        parse_options(options, SamplingDefaults())
    except ForedraftError as error:
        raise click.UsageError(str(error)) from None
    if options["logprobs"] is not None and not logprobs_shown:
        terminal.note("Note: log probabilities are shown only by `run --json`.")


def _opening(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [{"role": "system", "content": system}]
