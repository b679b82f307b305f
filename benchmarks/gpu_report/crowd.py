"""Eight clients at once, with and without speculation."""

import time

from clients import serve

from foredraft import ForedraftError, Generator
from foredraft.runtime.diagnostics.instrumented import InstrumentedGenerator
from foredraft.runtime.generator import pipeline_of

from .findings import Findings, LeftOutError
from .settings import Settings
from .timing import SlowestPass, cases_for

CLIENTS = 8
_PAIRS = 5


def time_clients(settings: Settings, backend: str, findings: Findings) -> None:
    """The first pair of rounds is the new generator's first burst. Times include the prompts."""
    options = {"max_tokens": settings.tokens, "temperature": 0}
    with InstrumentedGenerator(settings.folder_of(backend)) as bench:
        prompts = [case.ids for case in cases_for(bench, settings, CLIENTS)]
        alone = [bench.generate(prompt, speculate="off", **options).token_ids for prompt in prompts]
    started = time.perf_counter()
    try:
        generator = Generator(settings.folder_of(backend), max_batch=CLIENTS)
    except ForedraftError as error:
        raise LeftOutError(str(error)) from None
    with generator:
        pipeline = pipeline_of(generator)
        findings.add(load_seconds=time.perf_counter() - started, together=pipeline.limits.sequences)
        slowest = SlowestPass(pipeline.models)
        pairs = []
        for number in range(min(settings.rounds, _PAIRS)):
            pair = {}
            for way in ("auto", "off")[:: -1 if number % 2 else 1]:
                rate, results = serve(generator, prompts, CLIENTS, speculate=way, **options)
                changed = sum(result.token_ids != ids for result, ids in zip(results, alone, strict=True))
                pair[way] = {"tokens_per_second": rate, "changed": changed}
            pairs.append(pair)
            findings.add(pairs=pairs, clients=len(prompts), slowest_pass=slowest.seconds)
