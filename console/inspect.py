"""What `foredraft inspect` prints."""

import reprlib
from collections.abc import Iterator

import msgspec
from rich.table import Table

from ..engines.bundle.manifest import GenerationDefaults
from ..engines.bundle.memory_plan import format_bytes
from ..engines.trt.store import EngineRecord
from ..runtime.diagnostics.bundle_report import DeviceReport, Report, TrialReport
from .escaping import plain_console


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
    if report.backend in ("cpu", "cuda"):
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
                line(f"The {part}: {origin.name}, {exactly}, licence {origin.license or 'not stated'}")

    if report.backend in ("cpu", "cuda"):
        for reason in dict.fromkeys(filter(None, (model.why_no_kernels for model in models))):
            line(f"Why standard operators: {reason}")

    sampling = ", ".join(f"{name} {value}" for name, value in msgspec.structs.asdict(report.sampling).items())
    is_full = report.memory_context == report.models["target"].context
    cached = "the context full" if is_full else f"{report.memory_context} tokens cached"
    line(f"Memory with {cached}: {format_bytes(report.memory_total)}")
    if vision := report.vision:
        about = f"{vision.family}, {vision.parameters:,} parameters in {vision.precision}"
        line(f"Images: yes. The first loads the encoder, with {format_bytes(vision.weights)} of weights ({about})")
    else:
        line("Images: no" + (f". It reads text only, since {report.why_no_vision}" if report.why_no_vision else ""))
    line(f"Chat template: {'yes' if report.chat_template else 'none, so prompts must be raw text'}")
    line(f"End tokens: {', '.join(map(str, report.end_tokens)) or 'none'}")
    line(f"Default sampling: {sampling if report.sampling.temperature else 'greedy'}")
    usual = msgspec.structs.asdict(GenerationDefaults())
    given = msgspec.to_builtins(report.generation)
    if others := {name: value for name, value in given.items() if value != usual[name]}:
        line("Other defaults: " + ", ".join(f"{name} {reprlib.repr(value)}" for name, value in others.items()))
    for engine in report.engines:
        line(f"Engine for the {engine.role}: {describe_engine(engine)}")
        for text in describe_trial(report.trials[engine.engine]) if engine.engine in report.trials else ():
            line(f"  {text}")
    for name, backend in report.backends.items():
        free = f", {format_bytes(backend.free_memory)} free" if backend.free_memory else ""
        line(f"Backend {name}: " + (f"works here{free}" if backend.available else f"unavailable. {backend.reason}"))
    if report.device:
        line(_describe_device(report.device))


def describe_engine(engine: EngineRecord) -> str:
    form = f"{engine.form} form" if engine.form else "built by an earlier release, so build it again"
    return f"{engine.target}, {form}, {format_bytes(engine.file.size)}"


def describe_trial(trial: TrialReport) -> Iterator[str]:
    """Yields a line for the trial's outcome, and one for each batch size and length that was timed."""
    yield f"Trial on {trial.gpu}: {trial.outcome}{', and chosen' if trial.chosen else ''}: {trial.detail}"
    for sequences, cached in sorted({(timing.sequences, timing.cached) for timing in trial.timings}):
        times = ", ".join(
            f"{timing.rows}: {1e3 * timing.seconds:.3g} ms" + " (unused)" * (timing.rows not in trial.widths[sequences])
            for timing in trial.timings
            if (timing.sequences, timing.cached) == (sequences, cached)
        )
        yield f"  {sequences} request{'s' * (sequences > 1)} after {cached} tokens, by rows: {times}"


def _describe_device(device: DeviceReport) -> str:
    given = [device.sm and f"sm {device.sm}", device.memory is not None and f"{format_bytes(device.memory)} free"]
    subject = f"A device with {' and '.join(part for part in given if part)}"
    if not device.runs:
        return f"{subject}: it would not run there"
    needs = [
        f"{format_bytes(device.memory_needed or 0)} of memory",
        device.software,
        device.oldest_driver and f"a driver no older than {device.oldest_driver}",
    ]
    return f"{subject}: it would run there. It needs {'; '.join(filter(None, needs))}"
