"""Microseconds of Python in one step on the TensorRT backend, from a stream's `next` to its chunk.

The GPU is left out: every call to the driver or to TensorRT returns at once, and the models' logits come from a script,
in which the draft is wrong at a quarter of the positions. All else is real, the tokenizer included. The proposer's
clock is the real one, plus 10 ms for each target pass and 1 ms for each draft pass. The script's own time is left out.
"""

import argparse
import itertools
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import no_gpu
import numpy as np
from cuda.bindings import driver
from report import print_table
from workload import DRAFT

from foredraft import Generator
from foredraft.engines.backend import PassScores
from foredraft.exporter.export import export
from foredraft.exporter.settings import ExportSettings
from foredraft.runtime.generator import pipeline_of

CASES = ((1024, 300), (8192, 300), (8192, 7800))  # context, and tokens in the prompt
GREEDY = {"temperature": 0}
SAMPLED = {"temperature": 0.7, "top_k": 20, "top_p": 0.8}
DRAFTING = {"off": {"speculate": "off"}, "4 drafted": {"draft_tokens": 4}, "auto": {}}
MODES = {
    **{f"greedy, {name}": GREEDY | options for name, options in DRAFTING.items()},
    **{f"sampled, {name}": SAMPLED | options for name, options in DRAFTING.items()},
}
NEW_TOKENS = 300


class Script:
    """Makes both models continue a real text. What a row predicts follows from its position alone."""

    def __init__(self, generator: Generator) -> None:
        page = (Path(__file__).parent.parent / "LICENSE").read_text(encoding="utf-8")
        pipeline = pipeline_of(generator)
        self.text = pipeline.tokenizer.encode(" ".join(page.split()) * 6, add_special_tokens=False)
        self.own_seconds = 0.0
        self._pass_seconds = 0.0
        self._vocabulary = pipeline.limits.vocabulary

        random = np.random.default_rng(0)
        right = np.array(self.text[1:])[:, None]
        wrong = random.random(right.shape) < 0.25
        ranks = np.arange(64)
        logits = -ranks * random.uniform(0.2, 3, right.shape) * (2 - 1.5 * wrong)
        self._logits = logits.astype(np.float32)
        self._totals = np.log(np.exp(self._logits).sum(axis=1))
        ids = (right - 100 + 701 * ranks) % (self._vocabulary - 100) + 100  # distinct, and none ends the output
        ids[:, :1] = right
        self._direct(pipeline.models["target"], ids, 0.010)
        self._direct(pipeline.models["draft"], ids + wrong * (ranks == 0), 0.001)
        pipeline.decode_with(pipeline.models, clock=lambda: self.clock() + self._pass_seconds)

    def clock(self) -> float:
        return time.perf_counter() - self.own_seconds

    def _direct(self, backend, ids: np.ndarray, seconds: float) -> None:
        forward = backend.forward

        def scripted(passes):
            found = forward(passes)
            started = time.perf_counter()
            start, _, parents, num_logits, _ = passes[0]
            positions = []
            for parent in parents:
                positions.append(start if parent < 0 else positions[parent] + 1)
            found = {0: self._scores(found[0], ids, positions[-num_logits:])}
            self._pass_seconds += seconds
            self.own_seconds += time.perf_counter() - started
            return found

        backend.forward = scripted

    def _scores(self, real, ids: np.ndarray, positions: list[int]) -> PassScores:
        def fetch(row: int) -> np.ndarray:
            logits = real.logits(row)
            started = time.perf_counter()
            logits[:] = self._logits[positions[row], -1]
            logits[ids[positions[row]]] = self._logits[positions[row]]
            self.own_seconds += time.perf_counter() - started
            return logits

        rows = np.array(positions)
        return PassScores(ids[rows], self._logits[rows], True, real.cold, fetch, self._totals[rows])


class Synchronizations:
    """Counts the calls that wait for the GPU."""

    def __init__(self) -> None:
        self.count = 0
        self._result = driver.cuStreamSynchronize(None)
        driver.cuStreamSynchronize = self._wait

    def _wait(self, stream: object) -> object:
        self.count += 1
        return self._result


def make_bundle(folder: Path, model: str, context: int, backend: str) -> Path:
    export(ExportSettings(model, model, backend, "int8", context=context), folder)
    no_gpu.add_engines(folder)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=DRAFT, help="gives the tokenizer and the shapes")
    parser.add_argument("--backend", default="tensorrt", choices=["tensorrt", "tensorrt-legacy"])
    parser.add_argument("--repeats", type=int, default=15)
    args = parser.parse_args()
    no_gpu.install()
    waits = Synchronizations()
    runs = defaultdict(list)  # for a step: microseconds, synchronizations, and tokens drafted and accepted
    with tempfile.TemporaryDirectory() as folder, ExitStack() as opened:
        bundles = {c: make_bundle(Path(folder, str(c)), args.model, c, args.backend) for c in dict(CASES)}
        generators = {case: opened.enter_context(Generator(bundles[case[0]])) for case in CASES}
        scripts = {case: Script(generator) for case, generator in generators.items()}
        for repeat, case, mode in itertools.product(range(1 + args.repeats), CASES, MODES):
            script = scripts[case]
            chunks = generators[case].stream(script.text[: case[1]], max_tokens=NEW_TOKENS, seed=repeat, **MODES[mode])
            next(chunks)  # the prefill
            waits.count = 0
            started = script.clock()
            *_, last = chunks
            totals = [(script.clock() - started) * 1e6, waits.count, last.stats.drafted, last.stats.accepted]
            if repeat:  # the first prepares each shape
                runs[case, mode].append(np.array(totals) / last.stats.target_steps)

    rows = []
    for (context, cached), mode in itertools.product(CASES, MODES):
        micros, *counts = np.median(runs[(context, cached), mode], axis=0)
        place = [str(context), f"{cached} to {cached + NEW_TOKENS}"]
        rows.append([*place, mode, f"{micros:.0f}", *(f"{count:.1f}" for count in counts)])
    heads = ["Context", "Tokens cached", "Mode", "Microseconds a step", "Synchronizations", "Drafted", "Accepted"]
    print_table(heads, rows)


if __name__ == "__main__":
    main()
