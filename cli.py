"""The `foredraft` command: parse, call, print."""

import io
import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import click

from .console import flags, terminal
from .console.bench import print_measurement
from .console.build import print_outcomes
from .console.cache import list_cache, print_listing, remove_from_cache
from .console.chat.conversation import question
from .console.chat.loop import hold
from .console.inspect import print_report
from .console.page.html_report import check_writable, write_page
from .console.prefill import showing_prefill, with_prefill_progress
from .console.trace import print_trace
from .console.tune import print_ranking
from .console.verify import print_check, print_summary
from .engines.bundle.manifest import SamplingDefaults
from .engines.bundle.memory_plan import format_bytes
from .engines.registry import PRECISIONS, find_backend
from .engines.trt.build import build_advice, build_engines, caveat, try_engines
from .engines.trt.forms import FORMS
from .errors import ForedraftError, importing, visible
from .exporter.auto_export import find_bundle, importing_exporter
from .exporter.distill.settings import DistillSettings
from .exporter.settings import EXPORT_BACKENDS, ExportSettings
from .exporter.shipping import ship
from .runtime.diagnostics.bench.rounds import Setting
from .runtime.diagnostics.bench.run import DEFAULT_REPEATS, measure
from .runtime.diagnostics.bundle_report import inspect_bundle
from .runtime.diagnostics.instrumented import InstrumentedGenerator
from .runtime.diagnostics.verify.run import verify_bundle
from .runtime.diagnostics.workload import encode_case, questions_from, tasks_in_turn
from .runtime.generator import Generator
from .runtime.images.parts import read_image_file
from .runtime.options import parse_options
from .runtime.server import check_hosts, check_origins
from .runtime.server.launch import launch
from .runtime.server.settings import ServerSettings
from .runtime.text.prompt_files import read_prompt
from .version import VERSION


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            with terminal.showing_progress():
                return super().invoke(ctx)
        except ForedraftError as error:
            raise click.ClickException(str(error)) from None
        except MemoryError:
            raise click.ClickException("Out of memory. Free some, or use a smaller model or context.") from None
        except BrokenPipeError:
            raise  # click ends quietly when the reader has gone
        except OSError as error:
            raise click.ClickException(
                visible(f"{error}. Check the path, its permissions and the disk space.")
            ) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(VERSION, prog_name="foredraft")
def main() -> None:
    """Speculative decoding: the target model's own text, sooner.

    MODEL is a bundle folder, a Hugging Face id or a checkpoint folder. The last two are exported on first
    use, and reused afterwards.
    """
    sys.stdin = sys.stdin or io.TextIOWrapper(io.BytesIO())  # a service manager may have closed it
    terminal.set_up_output()


@main.command()
@click.argument("target")
@flags.draft
@flags.exporting
@click.option(
    "--draft-precision", type=click.Choice(PRECISIONS), help="[default: the target's; on cpu, int4 for a quantized one]"
)
@click.option("--draft-revision", help="The draft's branch, tag or commit.  [default: main]")
@flags.as_json
def export(output: Path, force: bool, as_json: bool, **settings: Any) -> None:
    """Write a bundle from checkpoints (Hugging Face ids or folders)."""
    for setting in ("precision", "revision"):
        if settings[f"draft_{setting}"] and settings["draft"] is None:
            raise click.UsageError(f"--draft-{setting} needs --draft.")
    with importing_exporter("Exporting"):
        from .exporter.export import export as export_bundle
    manifest = export_bundle(ExportSettings(**settings), output, force, terminal.progress_bar, terminal.note)
    size = sum(file.size for file in manifest.files.values())
    if as_json:
        precisions = {role: graph.precision for role, graph in manifest.graphs.items()}
        about = {"backend": manifest.backend, "precisions": precisions, "origins": manifest.origins}
        terminal.print_json({"path": str(output.absolute()), "size": size, **about})
    terminal.note(f"Wrote {output} ({format_bytes(size)}).")
    if find_backend(manifest.backend).compiled:
        terminal.note(build_advice(manifest.backend, output))


@main.command()
@click.argument("bundle", type=Path)
@click.option(
    "--sm",
    type=flags.Capabilities(),
    help="Compute capabilities, such as 86,89.  [default: this machine's GPU; without one, 80 and later]",
)
@click.option("-o", "--output", metavar="FOLDER", type=Path, help="Also write a bundle to ship, with no ONNX files.")
@click.option("--force", is_flag=True, help="Build engines again that are up to date, and replace a bundle in FOLDER.")
@click.option("--form", type=click.Choice(FORMS), help="Build this form alone.  [default: each that may be fastest]")
@flags.as_json
def build(
    bundle: Path, sm: list[int] | None, output: Path | None, force: bool, form: str | None, as_json: bool
) -> None:
    """Add TensorRT engines to a bundle, and try them if their GPU is here."""
    if output:
        outcomes = ship(bundle, output, sm or (), force, terminal.progress_bar, form)
    else:
        outcomes = build_engines(bundle, sm or (), force, terminal.progress_bar, form=form)
        try_engines(bundle, outcomes)
    print_outcomes(outcomes, output or bundle, as_json)
    if output:
        terminal.note(f"Wrote {output}, to ship. Keep {bundle}: another GPU or TensorRT version needs its weights.")
    if warning := caveat(bundle, outcomes[0].record.target):
        terminal.note(warning)


@main.command()
@click.argument("model")
@click.argument("prompt", required=False)
@click.option("--image", "images", metavar="FILE", type=Path, multiple=True, help="Ask about it. May be repeated.")
@flags.raw
@click.option("--json", "as_json", is_flag=True, help="Print the whole result as one JSON object.")
@click.option("--trace", is_flag=True, help="Show where each token came from, and the guesses that were rejected.")
@flags.generation
def run(
    model: str,
    prompt: str | None,
    images: tuple[Path, ...],
    raw: bool,
    as_json: bool,
    trace: bool,
    draft: str | None,
    system: str | None,
    backend: str | None,
    threads: int | None,
    context: int | None,
    prompt_cache: Path | None,
    prompt_cache_bytes: int | None,
    **options: Any,
) -> None:
    """Answer PROMPT, or the text on standard input."""
    _check_usage(options, raw, system, logprobs_shown=as_json)
    if images and raw:
        raise click.UsageError("--image needs the chat template, so it can't go with --raw.")
    if prompt is None:
        if sys.stdin.isatty():
            raise click.UsageError("Give a PROMPT, or pipe one to standard input.")
        prompt = read_prompt(terminal.piped_input(), "standard input")
    if not prompt:
        raise ForedraftError("The prompt is empty. Give some text as PROMPT or on standard input.")
    given = prompt if raw else [*_opening(system), question(prompt, [*map(read_image_file, images)])]
    bundle = _find(model, draft, backend, context)
    with InstrumentedGenerator(
        bundle,
        backend,
        threads,
        context,
        raises_draft_faults=False,
        prompt_cache=prompt_cache,
        prompt_cache_bytes=prompt_cache_bytes,
    ) as generator:
        pipeline = generator.pipeline
        if trace and as_json:
            with showing_prefill(pipeline):
                answer = generator.record(given, **options)
            terminal.print_json(vars(answer.result) | {"trace": generator.spell(answer)})
        elif trace:
            print_trace(with_prefill_progress(pipeline, generator.trace(given, **options)))
        elif as_json:
            with showing_prefill(pipeline):
                result = generator.generate(given, **options)
            terminal.print_json(result)
        else:
            chunks = with_prefill_progress(pipeline, generator.stream(given, **options))
            terminal.print_stream(chunks, pipeline.limits.context)


@main.command()
@click.argument("model")
@flags.generation
def chat(
    model: str,
    draft: str | None,
    system: str | None,
    backend: str | None,
    threads: int | None,
    context: int | None,
    prompt_cache: Path | None,
    prompt_cache_bytes: int | None,
    **options: Any,
) -> None:
    """Hold a conversation in the terminal."""
    _check_usage(options)
    with Generator(
        _find(model, draft, backend, context),
        backend,
        threads,
        max_batch=1,
        context=context,
        prompt_cache=prompt_cache,
        prompt_cache_bytes=prompt_cache_bytes,
    ) as generator:
        is_script = not sys.stdin.isatty()
        failed = hold(generator, _opening(system), options)
    if failed and is_script:  # a script has only the exit status to go by
        sys.exit(1)


@main.command()
@click.argument("model")
@flags.draft
@click.option("--sm", type=flags.Capabilities(), help="Judge it for a GPU of this compute capability, such as 89.")
@click.option("--memory", type=flags.Size(), help="Judge it for a device with this much free, such as 8GB.")
@flags.as_json
def inspect(model: str, draft: str | None, sm: list[int] | None, memory: int | None, as_json: bool) -> None:
    """Show a bundle's contents and memory, and whether it runs here or on another device."""
    if sm and len(sm) > 1:
        raise click.UsageError("--sm takes one compute capability here. Run the command once for each.")
    folder = find_bundle(model, draft, None, terminal.progress_bar, terminal.note, offline=True)
    report = inspect_bundle(folder, sm[0] if sm else None, memory)
    (terminal.print_json if as_json else print_report)(report)
    if report.device and report.device.reason:
        raise ForedraftError(report.device.reason)


@main.command()
@click.argument("bundle", type=Path)
@click.option("--quick", is_flag=True, help="Check only the checksums and the reference values.")
@flags.as_json
@flags.device
def verify(bundle: Path, quick: bool, as_json: bool, backend: str | None, threads: int | None) -> None:
    """Show that speculation leaves the output unchanged on this machine."""
    verdict = verify_bundle(bundle, backend, threads, quick, partial(print_check, stderr=as_json))
    (terminal.print_json if as_json else print_summary)(verdict)
    if verdict.cause:
        raise ForedraftError(verdict.cause)


@main.command()
@click.argument("bundle", type=Path)
@flags.prompts
@click.option("--per-task", type=click.IntRange(min=1), help="Prompts to take from each task.  [default: all]")
@click.option(
    "--repeats", type=click.IntRange(min=1), default=DEFAULT_REPEATS, show_default=True, help="Rounds a prompt."
)
@flags.answer_length
@click.option(
    "--speculate", type=flags.SOURCES, multiple=True, help="What to time beside off. May be repeated.  [default: auto]"
)
@click.option(
    "--accept",
    metavar="RULE",
    multiple=True,
    help="What to time beside exact: rejection, top-k:N or typical. May be repeated.",
)
@click.option("--report", metavar="FILE.html", type=Path, help="Also write a self-contained web page.")
@flags.as_json
@flags.raw
@flags.sampling
@flags.context
@flags.device
def bench(
    bundle: Path,
    prompts: Path | None,
    per_task: int | None,
    repeats: int,
    speculate: tuple[str, ...],
    accept: tuple[str, ...],
    report: Path | None,
    as_json: bool,
    raw: bool,
    system: str | None,
    backend: str | None,
    threads: int | None,
    context: int | None,
    **options: Any,
) -> None:
    """Measure speed with and without speculation."""
    rules = ("exact", *accept)
    for rule in rules:
        _check_usage(options | {"accept": rule}, raw, system)
    settings = [Setting(source, rule) for source in speculate or ["auto"] if source != "off" for rule in rules]
    questions = tasks_in_turn(questions_from(prompts), per_task)
    if report:
        check_writable(report, prompts)
    own_text = [options[name] for name in flags.TEXT_OPTIONS]
    framing = {name: options.pop(name) for name in ("tools", "template_variables", "allow_special_tokens")}
    with InstrumentedGenerator(bundle, backend, threads, context) as generator:
        cases = [encode_case(generator, question, raw, system, **framing) for question in questions]
        found = measure(generator, cases, settings, repeats, options, terminal.progress_bar)
    (terminal.print_json if as_json else print_measurement)(found)
    if report:
        write_page(found, report, is_private=any(map(bool, (prompts, system, *own_text))))
        terminal.note(f"Wrote {report}.")


@main.command()
@click.argument("target")
@click.option(
    "--draft", "drafts", metavar="DRAFT", multiple=True, help="A candidate beside any MTP head. May be repeated."
)
@click.option(
    "--draft-precision",
    "precisions",
    type=click.Choice(PRECISIONS),
    multiple=True,
    help="One to try. May be repeated.  [default: int4, int8 and a float type]",
)
@click.option("--memory", type=flags.Size(), help="The most for the bundle, such as 4GB.  [default: what is free]")
@flags.exporting
@flags.prompts
@flags.answer_length
@flags.threads
@flags.as_json
def tune(
    drafts: tuple[str, ...],
    precisions: tuple[str, ...],
    memory: int | None,
    output: Path,
    force: bool,
    prompts: Path | None,
    max_tokens: int,
    threads: int | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Write the fastest pairing that fits, which may have no draft."""
    if lacking := set(precisions) - set(offered := EXPORT_BACKENDS[settings["backend"]]):
        raise click.UsageError(f"This backend has no {min(lacking)} kernels. Choose from {', '.join(offered)}.")
    with importing_exporter("Tuning"):
        from .exporter.tune import run as tuning
    trial = tuning.Trial(drafts, precisions, memory, questions_from(prompts), max_tokens, threads)
    ranking = tuning.tune(ExportSettings(**settings), trial, output, force, terminal.progress_bar, terminal.note)
    (terminal.print_json if as_json else print_ranking)(ranking)
    terminal.note(f"Wrote {output}, with {ranking.winner.name}.")


@main.command()
@click.argument("target")
@flags.distilling
def distill(output: Path, force: bool, **settings: Any) -> None:
    """Train a drafter for TARGET on its own answers. The same command resumes."""
    _check_usage({}, settings["raw"], settings["system"])
    with importing("distill", "Distilling needs torch and the exporter's packages"):
        from .exporter.distill.run import distill as train
    try:
        score = train(DistillSettings(**settings), output, force, terminal.progress_bar, terminal.note)
    except KeyboardInterrupt:
        raise ForedraftError("Interrupted. To resume, run the same command, without `--force`.") from None
    terminal.note(f"Wrote {output}: {score}")
    same = [word for name in ("revision", "adapter") if settings[name] for word in (f"--{name}", settings[name])]
    terminal.note(f"Next: foredraft export {shlex.join([settings['target'], *same, '--draft', str(output)])} -o BUNDLE")


@main.command()
@click.argument("model")
@flags.draft
@flags.serving
@flags.context
@flags.device
def serve(model: str, draft: str | None, replicas: int | None, **settings: Any) -> None:
    """Answer OpenAI's and Anthropic's APIs over HTTP."""
    with _as_wrong_usage():
        check_origins(settings["cors_origins"])
        check_hosts(settings["allowed_hosts"])
    if not settings["api_keys"] and os.environ.get("FOREDRAFT_API_KEY"):
        raise click.UsageError("FOREDRAFT_API_KEY has only white space. Set it to a key, or unset it.")
    launch(
        ServerSettings(_find(model, draft, settings["backend"], settings["context"]), **settings),
        replicas,
        terminal.note,
    )


@main.group()
def cache() -> None:
    """List or remove the bundles that run, chat and serve exported by themselves."""


@cache.command("list")
@flags.as_json
def list_cached(as_json: bool) -> None:
    """Show each cached bundle, and whether this release would still use it."""
    (terminal.print_json if as_json else print_listing)(list_cache())


@cache.command("remove")
@click.argument("model")
def remove_cached(model: str) -> None:
    """Delete the cached bundles of MODEL: a Hugging Face id, a checkpoint folder, or a name from the list."""
    remove_from_cache(model)


def _find(model: str, draft: str | None, backend: str | None, context: int | None) -> Path:
    return find_bundle(model, draft, backend, terminal.progress_bar, terminal.note, context=context)


def _check_usage(
    options: dict[str, Any], raw: bool = False, system: str | None = None, logprobs_shown: bool = False
) -> None:
    """Refuse wrong values before a model takes seconds to load."""
    with _as_wrong_usage():
        parse_options(options, SamplingDefaults())
    if raw and system is not None:
        raise click.UsageError("--system needs the chat template, which --raw leaves out.")
    if not logprobs_shown and any(options.get(name) is not None for name in ("logprobs", "prompt_logprobs")):
        terminal.note("Note: log probabilities are shown only by `run --json`.")


@contextmanager
def _as_wrong_usage() -> Iterator[None]:
    try:
        yield
    except ForedraftError as error:
        raise click.UsageError(str(error)) from None


def _opening(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [{"role": "system", "content": system}]
