"""What `foredraft bench` found, in words and tables."""

from collections.abc import Callable

from ..engines.bundle.memory_plan import format_bytes
from ..errors import visible
from ..runtime.diagnostics.bench.metrics import Figures, Tally
from ..runtime.diagnostics.bench.run import Measurement
from .tables import Table, print_table, ratio

_POSITIONS = 8  # the most that are shown


def print_measurement(found: Measurement) -> None:
    print(visible(f"{subject(found)}.\n{method(found)}\n"))
    for table in (overview(found), by_task(found), by_source(found), by_position(found), costs(found)):
        if table.rows and len(table.heads) > 1:
            print_table(table)
    print("\n".join([memory(found), *verdicts(found)]))


def subject(found: Measurement) -> str:
    return ", drafted by ".join(found.models.values()) + ("" if "draft" in found.models else ", with no draft model")


def method(found: Measurement) -> str:
    sampling = f"temperature {found.temperature:g}" if found.temperature else "greedy"
    return (
        f"Prompts: {found.prompts}. Interleaved rounds of each: {found.repeats}. Up to {found.max_tokens} tokens, "
        f"{sampling}, on {found.backend} ({found.machine})."
    )


def overview(found: Measurement) -> Table:
    plain = found.settings[0]
    lines: dict[str, Callable[[Figures], str]] = {
        "Decoding, tokens/s": lambda each: f"{each.tokens_per_second:.1f}",
        "Speed-up": lambda each: "" if each is plain else ratio(each.speedup),
        "With the prompt": lambda each: "" if each is plain else ratio(each.end_to_end),
        "First token, s": lambda each: f"{each.first_token_seconds:.3g}",
        "Tokens a step": lambda each: f"{each.tokens_per_step:.2f}",
        "Answers changed": lambda each: "" if each is plain else f"{each.changed_answers} of {_answers(found)}",
    }
    if plain.log_likelihood is not None:
        lines["Lossless"] = lambda each: "yes" if each.lossless else "no"
        lines["Log-likelihood a token"] = lambda each: f"{each.log_likelihood:.3f}"
    rows = [[label, *map(cell, found.settings)] for label, cell in lines.items()]
    return Table(["", *(each.name for each in found.settings)], rows)


def by_task(found: Measurement) -> Table:
    def cell(each: Figures, task: str) -> str:
        return ratio(each.by_task[task]) if task in each.by_task else ""

    return _by_setting(found, "Speed-up by task", list(found.settings[0].by_task), cell)


def by_source(found: Measurement) -> Table:
    sources = sorted({source for each in found.settings for source in each.by_source})
    return _by_setting(found, "Accepted by source", sources, lambda each, source: _share(each.by_source.get(source)))


def by_position(found: Measurement) -> Table:
    def cell(each: Figures, position: str) -> str:
        return _share(dict(enumerate(each.by_position, 1)).get(int(position)))

    longest = min(max(len(each.by_position) for each in found.settings), _POSITIONS)
    return _by_setting(found, "Accepted by position", [str(n + 1) for n in range(longest)], cell)


def costs(found: Measurement) -> Table:
    rows = [
        [role, *(f"{1e3 * s:.3g}" if s < 1 else f"{1e3 * s:.0f}" for s in curve.values())]
        for role, curve in found.pass_seconds.items()
    ]
    return Table(["A pass in ms, by rows", *map(str, found.pass_seconds["target"])], rows)


def memory(found: Measurement) -> str:
    used = found.memory
    planned = " and ".join(f"{format_bytes(size)} for the {role}" for role, size in used.planned.items())
    measured = {"at the process's peak": used.process_peak, "on the GPU": used.device}
    parts = [f"{format_bytes(size)} {where}" for where, size in measured.items() if size is not None]
    return f"Memory: {'; '.join([*parts, f'with the context full, {planned}'])}."


def verdicts(found: Measurement) -> list[str]:
    """Returns a warning for each setting that is lossy, or that changed answers where it should not have."""
    plain, *others = found.settings
    lines = []
    for each in others:
        if not each.lossless and each.log_likelihood is not None and plain.log_likelihood is not None:
            exact = next((other for other in others if other.name == each.speculate), plain)
            gain = each.speedup.value / exact.speedup.value
            loss = each.log_likelihood - plain.log_likelihood
            lines.append(
                f"{each.name} is lossy: {gain:.2f}x the speed of {exact.name}, for {loss:+.3f} nats a token in the "
                "target's log-likelihood."
            )
        elif each.changed_answers and (each.accept == "exact" or not found.temperature):
            lines.append(f"{each.name} changed some answers. `foredraft verify` tells whether rounding explains that.")
    return lines


def _by_setting(found: Measurement, head: str, keys: list[str], cell: Callable[[Figures, str], str]) -> Table:
    settings = found.settings[1:]
    return Table([head, *(each.name for each in settings)], [[key, *(cell(s, key) for s in settings)] for key in keys])


def _answers(found: Measurement) -> int:
    return found.prompts * found.repeats


def _share(tally: Tally | None) -> str:
    return f"{tally.accepted / tally.drafted:.0%} of {tally.drafted}" if tally else ""
