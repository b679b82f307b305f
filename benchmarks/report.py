"""The tables that the benchmarks print."""

import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from statistics import geometric_mean, median

import numpy as np
from contender import Contender, Run, decode_rate
from rounds import Round

Rate = Callable[[list[Run]], float]
Results = dict[str, list[list[Round]]]  # by task, then repeat, then prompt


def read_bandwidth(threads: int) -> float:
    """Bytes a second that `threads` read from memory, at best."""
    parts = [np.arange((1 << 27) // threads) for _ in range(threads)]  # a gigabyte: far more than any cache
    with ThreadPoolExecutor(threads) as pool:

        def seconds() -> float:
            started = time.perf_counter()
            list(pool.map(np.bitwise_or.reduce, parts))
            return time.perf_counter() - started

        return sum(part.nbytes for part in parts) / min(seconds() for _ in range(10))


def print_report(results: Results, contenders: list[Contender], bandwidth: float) -> None:
    names = [contender.name for contender in contenders]
    rows = []
    for name in names:
        rates = [decode_rate([runs[name] for rounds in repeats for runs in rounds]) for repeats in results.values()]
        ratios = _ratios(results, decode_rate, name, "off")
        rows.append([name, *(f"{rate:.1f} ({ratio:.2f}x)" for rate, ratio in zip(rates, ratios, strict=True))])
    print_table(["Decode tokens/s", *results], rows)

    rows = []
    for contender in contenders:
        name = contender.name
        runs = [runs[name] for repeats in results.values() for runs in repeats[0]]
        floor = contender.weight_bytes / bandwidth
        rows.append(
            [
                name,
                *(_spread(_ratios(results, rate, name, "off")) for rate in (decode_rate, _whole_rate)),
                f"{sum(len(r.ids) - 1 for r in runs) / sum(r.steps for r in runs):.2f}" if runs[0].steps else "",
                f"{median(run.prefill for run in runs):.2f}, {max(run.prefill for run in runs):.1f}",
                f"{_prompt_rate(runs):.0f}",
                f"{max(run.peak_bytes for run in runs) / 1e9:.2f}",
                f"{1 / decode_rate(runs) / floor:.2f}",
            ]
        )
    heads = ["Decode against off", "End to end", "Tokens a step", "First token, s: median, longest", "Prompt tokens/s"]
    print_table(["", *heads, "Peak GB", "Time a token / floor"], rows)
    print(f"\nThe floor is the time to read the target's matrices once, at {bandwidth / 1e9:.1f} GB/s.")

    ours = [contender.name for contender in contenders if contender.peer_bits is None]
    rows = []
    for bits in sorted({contender.peer_bits for contender in contenders} - {None}, reverse=True):
        peers = [contender.name for contender in contenders if contender.peer_bits == bits]
        plain = [peer for peer in peers if peer.endswith("plain")]
        for label, rate, rivals in (
            ("Decode", decode_rate, peers),
            ("Plain decode", decode_rate, plain),
            ("End to end", _whole_rate, peers),
            ("Prompt", _prompt_rate, peers),
        ):
            if rivals:
                best = max(rivals, key=lambda peer, rate=rate: geometric_mean(_ratios(results, rate, peer, "off")))
                rows.append([label, best, *(_spread(_ratios(results, rate, name, best)) for name in ours)])
    if rows:
        print_table(["Against the best peer", "Which is", *ours], rows)


def _whole_rate(runs: list[Run]) -> float:
    return sum(len(run.ids) for run in runs) / sum(run.prefill + run.decode for run in runs)


def _prompt_rate(runs: list[Run]) -> float:
    return sum(run.prompt_tokens for run in runs) / sum(run.prefill for run in runs)


def _ratios(results: Results, rate: Rate, name: str, against: str) -> list[float]:
    """For each task, the median over its repeats, of which only the first reads the whole prompt."""
    counted = [repeats if rate is decode_rate else repeats[:1] for repeats in results.values()]
    return [
        median(rate([runs[name] for runs in rounds]) / rate([runs[against] for runs in rounds]) for rounds in repeats)
        for repeats in counted
    ]


def _spread(ratios: list[float]) -> str:
    return f"{geometric_mean(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def print_table(heads: list[str], rows: Iterable[list[str]]) -> None:
    print("\n|", " | ".join(heads), "|\n" + "|---" * len(heads) + "|")
    for row in rows:
        print("|", " | ".join(row), "|")
