"""The report as Markdown: the goals, what ran, each backend's figures, and then all of it as JSON."""

import json
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import geometric_mean, median
from typing import Any, NamedTuple

from .settings import PEER

Data = dict[str, Any]

_NOT_MEASURED = "not measured"


class _Goal(NamedTuple):
    name: str
    limit: float
    is_most: bool = False  # else the limit is the least
    unit: str = "x"
    rests_on_acceptance: bool = False


_GOALS = (
    _Goal("Plain decoding against the peer", 1),
    _Goal("16 rows against 1", 1.3, is_most=True),
    _Goal("`auto` against the peer's plain decoding", 2.5, rests_on_acceptance=True),
    _Goal("1 row against 4", 1.03, is_most=True),  # where both run in one bucket, only noise tells them apart
    _Goal("`auto` against `off`", 0.97, rests_on_acceptance=True),
    _Goal("`auto` against `off`, for eight clients", 0.97, rests_on_acceptance=True),
    _Goal("A first answer against a warm one", 0.8),
    _Goal("The slowest pass after a second load", 0.2, is_most=True, unit=" s"),
    _Goal("A pass after the longest cache against the shortest", 1.25, is_most=True),
    _Goal("Prompt processing against the peer, at its worst length", 1),
    _Goal("A second load", 3, is_most=True, unit=" s"),
)


def render(report: Data) -> str:
    return "\n\n".join(_blocks(report)) + "\n"


def speed_ratio(rounds: Iterable[Data], mode: str, way: str, baseline: str) -> float | None:
    """Of decode tokens a second: the geometric mean over tasks of the median over a task's rounds."""
    by_task = defaultdict(list)
    for played in rounds:
        ours, theirs = (played["answers"].get(name) for name in (way, baseline))
        if played["mode"] == mode and ours and theirs and ours["tokens"] and theirs["tokens"]:
            by_task[played["task"]].append(_rate([ours]) / _rate([theirs]))
    return geometric_mean(map(median, by_task.values())) if by_task else None


def _blocks(report: Data) -> Iterator[str]:
    steps = report["steps"]
    backends = {name: each for name, each in steps.items() if "timing" in each}
    yield "# Foredraft GPU report"
    ending = "Finished" if report["finished"] else "**Unfinished**"
    yield f"{ending} after {report['seconds']} s, of {report['minutes']:g} minutes allowed."
    for name, each in steps.items():
        if simulated := _simulation(each):
            yield f"**SIMULATED: {name} ran on {simulated}. Its times say nothing of a GPU.**"
    if description := steps["models"]["weights"]["found"].get("description"):
        yield f"{description} Precision: {report['precision']}."
    yield _table(["Machine", ""], report["machine"].items())

    if backends:
        yield "## Goals"
        columns = [_goals(each, report["random_weights"]) for each in backends.values()]
        rows = [
            [goal.name, f"at {'most' if goal.is_most else 'least'} {goal.limit:g}{goal.unit}", *cells]
            for goal, *cells in zip(_GOALS, *columns, strict=True)
        ]
        yield _table(["", "Goal", *backends], rows)
        yield f"Greedy decoding, with a short cache. The peer is {PEER}, timed in the same rounds."

    yield "## Steps"
    rows = [
        [subject, name, step["state"], f"{step['seconds']:.0f}", _summary(step)]
        for subject, each in steps.items()
        for name, step in each.items()
    ]
    yield _table(["Of", "Step", "State", "Seconds", ""], rows)
    if any(step["state"] == "cut short" for each in steps.values() for step in each.values()):
        yield "For what was cut short or left out for time, run again with more `--minutes`, or with one `--backend`."
    if report["suite_filter"]:
        yield f"The suite was cut down to `{report['suite_filter']}`."

    for name, each in backends.items():
        yield f"## {name} (simulated)" if _simulation(each) else f"## {name}"
        yield from _checks(each)
        yield from _trials(each)
        yield from _start(each["timing"]["found"])
        yield from _passes(each["timing"]["found"])
        yield from _prompts(each["timing"]["found"])
        yield from _answers(each["timing"]["found"], report)
        yield from _clients(each["clients"]["found"])

    for subject, each in steps.items():
        for name, step in each.items():
            if step["printed"]:
                yield f"## What {subject}, {name} last printed"
                yield textwrap.indent(step["printed"], "    ")

    yield "## Data"
    yield f"```json\n{json.dumps(report)}\n```"


def _simulation(steps: Data) -> str | None:
    return steps["probe"]["found"].get("simulated") if "probe" in steps else None


def _goals(steps: Data, random_weights: bool) -> list[str]:
    """A cell for each of `_GOALS`."""
    found, crowd = steps["timing"]["found"], steps["clients"]["found"]
    rounds = found.get("rounds", [])
    seconds = found["passes"][0]["seconds"] if found.get("passes") else None  # the target's, with the shortest cache
    answer = found.get("first_answer")
    gains = [pair["auto"]["tokens_per_second"] / pair["off"]["tokens_per_second"] for pair in crowd.get("pairs", [])]
    lengths = [each["seconds"]["1"] for each in found.get("passes", []) if each["role"] == "target"]
    prompts = [each["seconds"] for each in found.get("prompts", [])]
    figures = [
        speed_ratio(rounds, "greedy", "off", "peer"),
        seconds and seconds["16"] / seconds["1"],
        speed_ratio(rounds, "greedy", "auto", "peer"),
        seconds and seconds["1"] / seconds["4"],
        speed_ratio(rounds, "greedy", "auto", "off"),
        median(gains) if gains else None,
        answer and answer["first"] / answer["warm"],
        max((each["slowest_pass"] for each in (found, crowd) if "slowest_pass" in each), default=None),
        lengths[-1] / lengths[0] if len(lengths) > 1 else None,
        min((each["peer"] / each["off"] for each in prompts if "peer" in each), default=None),
        found.get("load_seconds"),
    ]

    def cell(goal: _Goal, figure: float | None) -> str:
        if figure is None:
            return _NOT_MEASURED
        if _simulation(steps):
            return f"{figure:.2f}{goal.unit}, simulated"
        met = figure <= goal.limit if goal.is_most else figure >= goal.limit
        provisos = ", at a made-up acceptance" * (goal.rests_on_acceptance and random_weights)
        provisos += ", unverified" * (steps["verify"]["state"] != "done")
        return f"{figure:.2f}{goal.unit}, {'met' if met else 'missed'}{provisos}"

    return list(map(cell, _GOALS, figures))


def _summary(step: Data) -> str:
    found = step["found"]
    parts = [found[key] for key in ("device", "library") if key in found]
    parts += [f"{role}: {model}" for role, model in found.get("models", {}).items()]
    if "checks" in found:
        counts = Counter(check["status"] for check in found["checks"])
        parts.append(", ".join(f"{count} {status}" for status, count in counts.items()))
    for tried in found.get("tried", []):
        options = " and ".join(name for name, is_on in tried["options"].items() if is_on) or "defaults"
        parts.append(f"{options}: " + (tried.get("message") or f"{tried['tokens_per_second']:.0f} tokens/s"))
    return "; ".join(filter(None, [*parts, step["note"]]))


def _checks(steps: Data) -> Iterator[str]:
    rows = [
        [name, check["name"], check["status"], check["message"]]
        for name in ("suite", "verify")
        for check in steps[name]["found"].get("checks", [])
        if check["status"] != "passed"
    ]
    if rows:
        yield _table(["Step", "Check", "Status", ""], rows)


def _trials(steps: Data) -> Iterator[str]:
    if seconds := steps.get("trial", {}).get("found", {}).get("load_seconds"):
        yield f"The first load, with its compiling and its trials, took {seconds:.1f} s."
    rows = []
    for trial in steps["trial"]["found"].get("trials", []) if "trial" in steps else ():
        lone = [each for each in trial["timings"] if each["sequences"] == 1]
        times = ", ".join(f"{each['rows']} after {each['cached']}: {1e3 * each['seconds']:.3g}" for each in lone)
        rows.append([trial["engine"], trial["outcome"] + ", chosen" * trial["chosen"], trial["detail"], times])
    if rows:
        yield _table(["Trial of", "Outcome", "", "Milliseconds, by rows and cached tokens"], rows)


def _start(found: Data) -> Iterator[str]:
    if answer := found.get("first_answer"):
        yield (
            f"A second load took {found['load_seconds']:.2f} s. Its first answer decoded {answer['first']:.0f} "
            f"tokens/s, and the same answer {answer['warm']:.0f} when warm."
        )


def _clients(found: Data) -> Iterator[str]:
    if not (pairs := found.get("pairs")):
        return
    yield (
        f"{found['clients']} clients at once, of which {found['together']} run together, after a load of "
        f"{found['load_seconds']:.2f} s. Times include the prompts. Pairs of rounds: {len(pairs)}."
    )
    rows = [
        [
            way,
            f"{pairs[0][way]['tokens_per_second']:.0f}",
            f"{median(pair[way]['tokens_per_second'] for pair in pairs):.0f}",
            f"{sum(pair[way]['changed'] for pair in pairs)} of {found['clients'] * len(pairs)}",
        ]
        for way in ("off", "auto")
    ]
    yield _table(["Speculation", "Tokens/s in the first round", "Median", "Answers unlike a lone `off`'s"], rows)


def _passes(found: Data) -> Iterator[str]:
    if "passes" not in found:
        yield "No pass was timed."
        return
    bandwidth = found["bandwidth"].get("bytes_a_second")
    yield "Milliseconds for a pass, by its rows. The floor is the time to read the weights and the live KV cache once."
    if bandwidth:
        yield f"Memory bandwidth, from a copy within the device: {bandwidth / 1e9:.4g} GB/s."
    else:
        yield f"The memory bandwidth could not be measured: {found['bandwidth']['message']}"
    rows = []
    for each in sorted(found["passes"], key=lambda each: not each["role"].startswith("target")):
        times = [f"{1e3 * seconds:.3g}" for seconds in each["seconds"].values()]
        against = [_NOT_MEASURED] * 2
        if bandwidth:
            floor = each["bytes"] / bandwidth
            against = [f"{1e3 * floor:.3g}", f"{each['seconds']['1'] / floor:.2f}x"]
        rows.append([each["role"], each["cached"], *times, *against])
    yield _table(["Model", "Cached", *found["passes"][0]["seconds"], "Floor", "1 row against it"], rows)

    rows = []
    for each in found["executions"]:
        kernels = "not counted" if each["kernels"] is None else each["kernels"]
        rows.append([each["role"], each["rows"], kernels, "yes" if each["captured"] else "no", each["fallback"] or ""])
    yield _table(["Model", "Rows", "Kernels a pass", "Captured as a graph", "Why not"], rows)


def _prompts(found: Data) -> Iterator[str]:
    rows = [
        [
            each["tokens"],
            *(f"{1e3 * each['seconds'][way]:.3g}" if way in each["seconds"] else "" for way in ("off", "peer")),
        ]
        for each in found.get("prompts", [])
    ]
    if rows:
        yield _table(["Prompt tokens", "Milliseconds to the first token", "The peer's"], rows)


def _answers(found: Data, report: Data) -> Iterator[str]:
    rounds = found.get("rounds")
    if not rounds:
        yield "No answer was timed."
        return
    answers = defaultdict(list)
    for played in rounds:
        for way, answer in played["answers"].items():
            if answer["tokens"]:
                answers[played["mode"], way].append(answer)
    count = sum(played["mode"] == "greedy" for played in rounds)
    yield f"Decoding: {count} of {report['rounds']} rounds, with answers of up to {report['tokens']} tokens."
    rows = []
    for (mode, way), some in answers.items():
        ratios = [speed_ratio(rounds, mode, way, baseline) for baseline in ("off", "peer")]
        per_step = sum(each["tokens"] for each in some) / sum(each["steps"] for each in some)
        changed = f"{sum(not each['same'] for each in some)} of {len(some)}"
        if (mode, way) == ("sampled", "peer"):
            changed = ""  # it draws other numbers
        cells = [_NOT_MEASURED if ratio is None else f"{ratio:.2f}x" for ratio in ratios]
        rows.append([mode, way, f"{_rate(some):.0f}", *cells, f"{per_step:.2f}", changed])
    headings = ["Tokens/s", "Against `off`", "Against the peer", "Tokens a step", "Answers changed from `off`'s"]
    yield _table(["Decoding", "Speculation", *headings], rows)
    if "peer" in found:
        yield found["peer"]["message"]


def _rate(answers: Sequence[Data]) -> float:
    return sum(each["tokens"] for each in answers) / sum(each["decode"] for each in answers)


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def line(cells: Iterable[object]) -> str:
        return "| " + " | ".join(" ".join(str(cell).replace("|", "/").split()) for cell in cells) + " |"

    return "\n".join([line(headings), "|---" * len(headings) + "|", *map(line, rows)])
