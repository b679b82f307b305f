"""How the commands read and show things: results on standard output, everything else on standard error."""

import io
import re
import reprlib
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import cast

import msgspec
from rich import progress as bars
from rich.console import Console
from rich.table import Table

from ..engines.bundle.manifest import GenerationDefaults
from ..engines.bundle.memory_plan import format_bytes
from ..errors import visible
from ..runtime.diagnostics.bundle_report import Report
from ..runtime.results import Chunk, FinishReason, Stats
from .escaping import plain_console

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def note(message: str, end: str = "\n") -> None:
    print(visible(message), end=end, file=sys.stderr, flush=True)


def piped_input() -> io.BufferedReader:
    stream = sys.stdin.buffer
    return stream if isinstance(stream, io.BufferedReader) else io.BufferedReader(cast(io.RawIOBase, stream))


def typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401  (gives `input` editing keys and history)
    with suppress(EOFError):
        while True:
            if not sys.stdout.isatty():  # `input` would write its prompt among the results
                note("> ", end="")
            yield input("> " if sys.stdout.isatty() else "")
    note("")


@contextmanager
def progress_bar(stage: str) -> Iterator[Callable[[float], None]]:
    label = bars.TextColumn("{task.description}", markup=False)
    columns = (label, bars.BarColumn(20), bars.TaskProgressColumn(), bars.TimeElapsedColumn())
    with bars.Progress(*columns, console=Console(stderr=True)) as progress:
        task = progress.add_task(visible(stage), total=1)
        yield lambda share: progress.update(task, completed=share)


def print_json(value: object) -> None:
    text = msgspec.json.encode(value).decode()  # which escapes only the first 32 control characters
    text = _CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
    sys.stdout.buffer.write(text.encode() + b"\n")  # JSON is UTF-8 whatever the locale
    sys.stdout.buffer.flush()


def print_stream(chunks: Iterable[Chunk]) -> str:
    """Show text as it comes, with any reasoning on standard error, and then the statistics. Returns the text."""
    text = ""
    summary = ""
    is_reasoning = False
    try:
        for chunk in chunks:
            text += chunk.text
            if chunk.reasoning or (is_reasoning and (chunk.text or chunk.finish_reason)):
                is_reasoning = not (chunk.text or chunk.finish_reason)
                note(chunk.reasoning, end="" if is_reasoning else "\n\n")
            # A model's escape sequences must not drive the terminal. A pipe gets the exact text.
            print(_CONTROL.sub("", chunk.text) if sys.stdout.isatty() else chunk.text, end="", flush=True)
            if chunk.stats and chunk.finish_reason:
                summary = summarize(chunk.stats, chunk.finish_reason)
    finally:
        print(flush=True)
    note(summary)
    return text


def summarize(stats: Stats, reason: FinishReason) -> str:
    parts = [f"{stats.new_tokens} tokens" + (" (length limit)" if reason == "length" else "")]
    if stats.target_steps and stats.decode_seconds:
        decoded = stats.new_tokens - 1  # the first comes from the prefill
        parts.append(f"{decoded / stats.decode_seconds:.1f} tokens/s")
        parts.append(f"{decoded / stats.target_steps:.2f} a target step")
    if stats.drafted:
        parts.append(f"{stats.accepted} of {stats.drafted} drafted accepted")
    if not stats.lossless:
        parts.append("lossy acceptance")
    parts.append(f"{stats.prompt_tokens}-token prompt in {stats.prefill_seconds:.2f} s")
    return f"[{', '.join(parts)}]"


def print_report(report: Report) -> None:
    console = plain_console()

    def line(text: str) -> None:
        console.print(text, soft_wrap=True)

    line(f"{report.path}: format version {report.format_version}, for {report.backend}, by {report.created_by}")
    if report.label:
        line(f"Label: {report.label}")
    size = format_bytes(sum(report.files.values()))
    if report.engines:
        size += f" ({format_bytes(sum(engine.file.size for engine in report.engines))} of engines)"
    line(f"{len(report.files)} files, {size}, checksums correct")
    if report.shipped:
        line("Shipped without its ONNX files, so it runs on these engines only")
    line("")

    table = Table(box=None, pad_edge=False)
    for heading in ("", *report.models):
        table.add_column(heading, overflow="fold", no_wrap=not heading)
    models = report.models.values()
    table.add_row("source", *(model.source for model in models))
    table.add_row(
        "family", *(model.family + (f", {model.layers} layers" if model.layers > 1 else "") for model in models)
    )
    table.add_row("graph", *("Optimum's: chains only" if model.traced else "native" for model in models))
    table.add_row("tokenizer", *("its own: translated" if model.translated else "the target's" for model in models))
    table.add_row("parameters", *(f"{model.parameters:,}" for model in models))
    table.add_row("precision", *(model.precision for model in models))
    if report.backend == "cpu":
        table.add_row("kernels", *(model.kernels or "standard operators" for model in models))
    table.add_row("vocabulary", *(str(model.vocabulary) for model in models))
    table.add_row("context", *(str(model.context) for model in models))
    table.add_row("weights", *(format_bytes(model.memory.weights) for model in models))
    table.add_row("cache", *(format_bytes(model.memory.cache) for model in models))
    table.add_row("activations", *(format_bytes(model.memory.activations) for model in models))
    table.add_row("buffers", *(format_bytes(model.memory.buffers) for model in models))
    console.print(table)

    line("")
    for role, model in report.models.items():
        for part, origin in ((role, model.origin), (f"{role}'s adapter", model.adapter)):
            if origin:
                exactly = f"commit {origin.commit}" if origin.commit else f"digest {origin.digest}"
                line(f"The {part}: {origin.name}, {exactly}")

    if report.backend == "cpu":
        for reason in dict.fromkeys(filter(None, (model.why_no_kernels for model in models))):
            line(f"Why standard operators: {reason}")

    sampling = ", ".join(f"{name} {value}" for name, value in msgspec.structs.asdict(report.sampling).items())
    line(f"Memory with the context full: {format_bytes(report.memory_total)}")
    line(f"Chat template: {'yes' if report.chat_template else 'none, so prompts must be raw text'}")
    line(f"End tokens: {', '.join(map(str, report.end_tokens)) or 'none'}")
    line(f"Default sampling: {sampling if report.sampling.temperature else 'greedy'}")
    usual = msgspec.structs.asdict(GenerationDefaults())
    given = msgspec.to_builtins(report.generation)
    if others := {name: value for name, value in given.items() if value != usual[name]}:
        line("Other defaults: " + ", ".join(f"{name} {reprlib.repr(value)}" for name, value in others.items()))
    for engine in report.engines:
        line(f"Engine for the {engine.role}: {engine.target}, {format_bytes(engine.file.size)}")
    for name, backend in report.backends.items():
        free = f", {format_bytes(backend.free_memory)} free" if backend.free_memory else ""
        line(f"Backend {name}: " + (f"works here{free}" if backend.available else f"unavailable. {backend.reason}"))
