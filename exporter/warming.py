"""Having a target write a little text, for the table from which `recycle` drafts before it has seen any."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from ..engines.bundle.manifest import MANIFEST_FILE, Manifest
from ..engines.bundle.reader import Bundle, record_file
from ..engines.files import link_or_copy
from ..engines.progress import Announce, Progress
from ..errors import ForedraftError
from ..runtime.drafters.warm_table import Entry
from ..runtime.pipeline import Pipeline
from ..runtime.results import TokenLogprob
from ..runtime.sampling.candidates import NUM_CANDIDATES, NUM_WEIGHED
from ..runtime.sampling.sampler import Branch
from ..runtime.text.questions import framed
from .model_files import Report
from .own_prompts import TEMPERATURE, TOP_K, PromptWriter

_FILE = "warm-table.json"
_LEAST_VOCABULARY = 2048  # a smaller one's table fills within a request's first steps
_CONVERSATIONS = 64  # about 6,000 tokens. Twice as many add 1% to the tokens of a step
_ANSWER = 64  # tokens
_CONTEXT = 320
_AT_ONCE = 16
_LEAST_PROB = 0.02  # a less likely candidate would not repay the time of weighing it

# The tokens before a token that the target wrote, and what it could have written there.
_Seen = tuple[Branch, TokenLogprob]


def warmed(
    bundle: Bundle, export_for_cpu: Callable[[Path], object], progress: Progress, announce: Announce
) -> Manifest:
    """Adds `recycle`'s starting table to a bundle that is being written, and returns the updated manifest.

    The table is left out if the target can't run here, or has a small vocabulary. A target always gets the same table.
    It runs alone and quantized in a scratch bundle, which `export_for_cpu` writes if `bundle`'s own files can't serve.
    """
    target = bundle.manifest.target
    if target.geometry.vocabulary < _LEAST_VOCABULARY:
        return bundle.manifest
    try:
        with TemporaryDirectory(dir=bundle.folder) as scratch, progress("Warming the drafts") as report:
            alone = Path(scratch, "bundle")
            if target.paging and target.paging.on_host and target.precision != "fp32":
                _link_target(bundle, alone)
            else:
                export_for_cpu(alone)
            entries = entries_of(_own_text(alone, target.geometry.context, report))
    except (ForedraftError, MemoryError) as error:
        cause = "There is too little memory to run it." if isinstance(error, MemoryError) else error
        announce(f"Note: the target could not warm its drafts, so first requests will be a little slower. {cause}")
        return bundle.manifest
    (bundle.folder / _FILE).write_bytes(msgspec.json.encode(entries))
    return _listing_table(bundle)


def with_table_of(lender: Bundle, bundle: Bundle) -> Manifest:
    """Gives `bundle` the table of `lender`, a bundle of the same target, if that has one. Returns the manifest."""
    if not lender.manifest.warm_table:
        return bundle.manifest
    link_or_copy(lender.folder / lender.manifest.warm_table, bundle.folder / _FILE)
    return _listing_table(bundle)


def _listing_table(bundle: Bundle) -> Manifest:
    files = bundle.manifest.files | {_FILE: record_file(bundle.folder / _FILE)}
    return msgspec.structs.replace(bundle.manifest, warm_table=_FILE, files=files)


def _link_target(bundle: Bundle, destination: Path) -> None:
    manifest = bundle.manifest
    names = [*manifest.target.files, manifest.text.tokenizer, *manifest.text.chat_templates.values()]
    names += manifest.vision.files if manifest.vision else []
    destination.mkdir()
    for name in set(names):
        link_or_copy(bundle.folder / name, destination / name)
    alone = msgspec.structs.replace(manifest, draft=None, files={name: manifest.files[name] for name in names})
    (destination / MANIFEST_FILE).write_bytes(alone.encode())


def _own_text(bundle: Path, context: int, report: Report) -> list[_Seen]:
    """Has the target write and answer prompts, and returns each token's context and top candidates.

    Raises ForedraftError if this `cpu` bundle can't run here, or can run only one request at a time.
    """
    context = min(context, _CONTEXT)
    pipeline = Pipeline(bundle, "cpu", None, _AT_ONCE, _AT_ONCE * context, context=context, shares_weights=False)
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        try:
            if pipeline.models["target"].per_pass == 1:
                raise ForedraftError("It needs Foredraft's CPU kernels, which don't run this model here.")
            tokenize = pipeline.tokenize
            writer = PromptWriter(pipeline.tokenizer, lambda prompt, **options: tokenize(prompt, options), context)
            seen: list[_Seen] = []
            for done, found in enumerate(pool.map(partial(_converse, pipeline, writer), range(_CONVERSATIONS)), 1):
                seen += found
                report(done / _CONVERSATIONS)
        finally:
            pipeline.close()  # which ends the requests that the pool would wait for
    return seen


def entries_of(seen: Iterable[_Seen]) -> list[Entry]:
    """Returns the table's entries: the mean distribution of the next token after each context of up to two tokens.

    The mean of the next shorter context counts as one more sighting.
    """
    totals: dict[Branch, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    counts: Counter[Branch] = Counter()
    for before, written in seen:
        for context in {before[-2:], before[-1:], ()}:
            counts[context] += 1
            for token, logprob in written.top:
                totals[context][token] += math.exp(logprob)

    means: dict[Branch, list[tuple[int, float]]] = {}
    entries = []
    for context in sorted(totals, key=lambda each: (len(each), each)):
        total = totals[context]
        for token, prob in means[context[1:]] if context else ():
            total[token] += prob
        likeliest = sorted(total, key=lambda token: (-total[token], token))[: 2 * NUM_WEIGHED]
        means[context] = [(token, total[token] / (counts[context] + bool(context))) for token in likeliest]
        if kept := [pair for pair in means[context][:NUM_CANDIDATES] if pair[1] >= _LEAST_PROB]:
            entries.append(Entry(context, [token for token, _ in kept], [round(math.log(prob), 2) for _, prob in kept]))
    return entries


def _converse(pipeline: Pipeline, writer: PromptWriter, number: int) -> list[_Seen]:
    """Has the target write prompt `number` and answer it. Returns each token's context and top candidates."""
    seen: list[_Seen] = []

    def write(ids: list[int], **limits: object) -> list[int]:
        sampling = {"temperature": TEMPERATURE, "top_k": TOP_K, "top_p": 1.0, "seed": number, "speculate": "off"}
        result = pipeline.finish(pipeline.request(ids, sampling | limits | {"logprobs": NUM_WEIGHED}))
        text = ids + result.token_ids
        seen.extend((tuple(text[:end][-2:]), each) for end, each in enumerate(result.logprobs or (), len(ids)))
        return result.token_ids

    opening = writer.opening(number)
    stops = [token for token in opening.stop_tokens if token < pipeline.limits.vocabulary]
    written = write(opening.ids, min_tokens=opening.min_tokens, max_tokens=opening.max_tokens, stop_token_ids=stops)
    has_template = "default" in pipeline.bundle.manifest.text.chat_templates
    prompt = framed(writer.question(opening, written), has_template, raw=False, system=None)
    write(pipeline.tokenize(prompt, {})[1 - pipeline.limits.context :], max_tokens=_ANSWER)
    return seen
