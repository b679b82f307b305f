"""Microseconds of Python in a step that no pass of a GPU would hide. It needs no GPU.

The models answer once, on the CPU and under a clock that gives their passes a GPU's times. Then the same calls are
timed with each pass's scores played back. Give it a bundle that was exported for a GPU, so that it drafts as it would
there. What a backend itself does, to launch a pass and to keep its accepted rows, is not counted.
"""

import statistics
import time
from collections.abc import Mapping
from functools import cache

from report import print_table
from workload import arguments, load_prompts

from foredraft.engines.backend import Backend, Backlog, ForwardInput, PassScores, work_off
from foredraft.runtime.diagnostics.instrumented import InstrumentedGenerator

SAMPLING = {
    "Greedy": {"temperature": 0},
    "Sampled": {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "seed": 1},
}
# Seconds for a pass, and for each row of it. The target's and the draft model's are an H100's, for 1.35B and 135M.
COSTS = {"target": (740e-6, 25e-6), "model": (340e-6, 6e-6), "head": (70e-6, 1e-6)}


class Playback:
    """A model that is run until `rewind`, and from then on gives the same scores in the same order."""

    def __init__(self, model: Backend, costs: tuple[float, float], times: dict[str, float]) -> None:
        self.limits = model.limits
        self.per_pass = 1
        self.states = self.storage = self.cache_bytes = None
        self.backlog = Backlog()
        self.passes = 0
        self._model = model
        self._costs = costs
        self._times = times
        self._recorded: list[tuple[ForwardInput, PassScores]] = []
        self._is_recording = True

    def rewind(self) -> None:
        self.passes = 0
        self._is_recording = False

    def forward(self, passes: Mapping[int, ForwardInput]) -> dict[int, PassScores]:
        started = time.perf_counter()
        if self._is_recording:
            self._recorded.append((passes[0], _kept(self._model.forward(passes)[0])))
        part, scores = self._recorded[self.passes]
        assert part == passes[0], "the calls were not repeated exactly"
        self.passes += 1
        self._times["simulated"] += self._costs[0] + self._costs[1] * len(part.tokens)
        waiting = time.perf_counter()
        work_off(self.backlog)
        self._times["hidden"] += time.perf_counter() - waiting
        self._times["in passes"] += time.perf_counter() - started
        return {0: scores}

    def commit(self, *arguments: object) -> None:
        if self._is_recording:
            self._model.commit(*arguments)

    def open(self, *arguments: object) -> None:
        """Nothing needs room."""

    trim = open


def _kept(scores: PassScores) -> PassScores:
    """With the whole rows that are fetched before the next pass."""
    totals = None if scores.logsumexp is None else scores.logsumexp.copy()
    fetch = cache(lambda row: scores.logits(row).copy())
    return PassScores(scores.top_ids.copy(), scores.top_logits.copy(), True, False, fetch, totals)


def measure(bench: InstrumentedGenerator, prompts: list[list[int]], options: dict, repeats: int) -> list[str]:
    times = dict.fromkeys(("simulated", "hidden", "in passes"), 0.0)
    names = {"target": "target", "draft": bench.sources[0]}
    models = {role: Playback(model, COSTS[names[role]], times) for role, model in bench.lend_backends().items()}

    def play() -> tuple[float, ...]:
        times["simulated"] = 0.0
        bench.pipeline.decode_with(models, lambda: times["simulated"])
        seconds = hidden = steps = tokens = rows = 0
        for ids in prompts:
            bench.forget()
            chunks = bench.stream(ids, **options)
            next(chunks)
            next(chunks, None)  # which has the drafters' reading of the prompt
            before = time.perf_counter() - times["in passes"], times["hidden"], models["target"].passes
            rest = list(chunks)
            seconds += time.perf_counter() - times["in passes"] - before[0]
            hidden += times["hidden"] - before[1]
            steps += models["target"].passes - before[2]
            tokens += sum(len(chunk.token_ids) for chunk in rest)
            rows += rest[-1].stats.drafted if rest else 0
        drafts = models["draft"].passes if "draft" in models else 0
        for model in models.values():
            model.rewind()
        return 1e6 * seconds / steps, 1e6 * hidden / steps, tokens / steps, rows / steps, drafts / steps

    play()
    seconds, hidden, *counts = map(statistics.median, zip(*(play() for _ in range(repeats)), strict=True))
    return [f"{seconds:.0f}", f"{hidden:.0f}", *(f"{count:.2f}" for count in counts)]


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--settings", default="off,auto", help="a list of values of `speculate`")
    parser.add_argument("--repeats", type=int, default=9)
    args = parser.parse_args()
    prompts = [ids for _, ids in load_prompts(args)]
    with InstrumentedGenerator(args.bundle, "cpu", args.threads) as bench:
        rows = [
            [f"{name}, `{setting}`", *measure(bench, prompts, options | more, args.repeats)]
            for setting in args.settings.split(",")
            for name, options in SAMPLING.items()
            for more in [{"speculate": setting, "max_tokens": args.max_tokens}]
        ]
    print_table(["A step", "Microseconds", "And while a pass runs", "Tokens", "Guesses", "Drafter's passes"], rows)


if __name__ == "__main__":
    main()
