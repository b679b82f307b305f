"""Tiny checkpoints, a scripted backend and a simulated clock."""

import asyncio
import copy
import functools
import itertools
import json
import math
import os
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from click.testing import CliRunner
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers.pytorch_utils import Conv1D

import foredraft
from foredraft import cli
from foredraft.engines.backend import ForwardInput, Limits
from foredraft.engines.bundle import reference
from foredraft.engines.bundle.manifest import checksum_of
from foredraft.engines.bundle.reader import open_bundle
from foredraft.engines.kernels.library import manifest_as_run
from foredraft.engines.ort.cpu_sessions import open_cpu_session
from foredraft.engines.paged.host_models import host_backend
from foredraft.engines.registry import BACKENDS
from foredraft.engines.states.recurrent import RecurrentStates
from foredraft.engines.trt.build import check_support_here, choose_target
from foredraft.exporter.export import export
from foredraft.exporter.families.gpt2 import levelled
from foredraft.exporter.quantization import quantize, tensorrt_matmul
from foredraft.exporter.settings import ExportSettings
from foredraft.runtime.diagnostics.instrumented import InstrumentedGenerator
from foredraft.runtime.diagnostics.verify.memoized import MemoizedBackend, MemoizedHead
from foredraft.runtime.generator import pipeline_of

transformers.logging.disable_progress_bar()

ON_WINDOWS = sys.platform == "win32"
posix_only = pytest.mark.skipif(ON_WINDOWS, reason="it needs POSIX signals, a shell or file ownership")
CHECKOUT = Path(__file__).resolve().parents[2]
BOS, EOS, END_OF_TURN = 0, 1, 2
VOCABULARY = 272  # the tokenizer's 265, padded
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}<eot>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
MARKED_TEMPLATE = TEMPLATE.replace("assistant: ", "assistant§")  # for the `speaking` fixture
HELLO = [{"role": "user", "content": "Hello"}]
# The largest difference in a logit that rounding on a device explains. A wrong row or position makes it above 1.
BOUNDS = {"fp32": 1e-3, "fp16": 0.12, "bf16": 0.6, "int8": 0.12, "int4": 0.12}
FP16 = 0.05  # the largest difference in a logit that float16 explains; a wrong row or position makes it above 1
TINY = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 384,
    "initializer_range": 0.15,
    "bos_token_id": BOS,
    "eos_token_id": None,  # so that random weights run to the limit
}


def byte_tokenizer(reverse=False):
    """Mostly a token a byte, so that most non-ASCII characters are split. It adds a BOS."""
    special = ["<s>", "</s>", "<eot>"]
    merges = [("t", "h"), ("th", "e"), ("Ġ", "the"), ("i", "n"), ("a", "n"), ("Ġ", "æ")]  # æ starts 漢
    pieces = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet(), reverse=reverse), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return tokenizer


_BYTES = byte_tokenizer()


def encode(text):
    return _BYTES.encode(text, add_special_tokens=False).ids


def randomize(model):
    """transformers starts norms and biases at 1 and 0, which would hide a mix-up."""
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data.normal_(parameter.mean().item(), 0.2)
    return model


def tiny_model(seed=0, noise=0.0, **config):
    """With `noise`, a blurred copy of the same seed's model: a draft that is right some of the time."""
    torch.manual_seed(seed)
    model = randomize(transformers.LlamaForCausalLM(transformers.LlamaConfig(**TINY | config)).eval())
    for parameter in model.parameters():
        parameter.data += noise * torch.randn_like(parameter)
    return model


@functools.cache
def rounded(model, backend, precision):
    """A copy with the weights that a GPU's graph holds in `precision`, which calibration decides as it exports."""
    if not precision.startswith("int"):
        return model
    blocked, restored = quantize.blocked, {}

    def key(row):
        return row.astype(np.float32).tobytes()

    def as_held(rows):
        """Granite's multipliers and Gemma's scales are rounded with the weights. Routers and decays are not."""
        config = model.config
        granites = getattr(config, "residual_multiplier", 1), 1 / getattr(config, "logits_scaling", 1)
        gemmas = [s for name, scales in model.named_parameters() if "per_expert" in name for s in scales.tolist()]
        for factor in (1, *granites, *gemmas):
            if key(rows[0] * np.float32(factor)) in restored:
                return np.array([restored[key(row * np.float32(factor))] for row in rows]) / np.float32(factor)
        assert len(rows) <= 8
        return rows

    def recording(weight, bits, block, factors=None):
        values, scales = blocked(weight, bits, block, factors)
        rows = (values * np.repeat(scales, block, axis=1))[:, : weight.shape[1]] / (1 if factors is None else factors)
        restored.update(zip(map(key, np.asarray(weight)), rows, strict=True))
        return values, scales

    def recording_twice(weight, round_twice=tensorrt_matmul.round_twice):
        values, scales = round_twice(weight)
        both = (values * np.repeat(scales, values.shape[1] // scales.shape[1], axis=1)).reshape(len(weight), 2, -1)
        restored.update(zip(map(key, np.asarray(weight)), both.sum(axis=1)[:, : weight.shape[1]], strict=True))
        return values, scales

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(quantize, "blocked", recording),
        mock.patch.object(tensorrt_matmul, "round_twice", recording_twice),
    ):
        make_bundle(Path(folder, "out"), save_checkpoint(Path(folder, "in"), model), None, precision, backend=backend)
    model = copy.deepcopy(model)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear | Conv1D):
            turn = np.transpose if isinstance(layer, Conv1D) else np.asarray
            rows, means, spreads = turn(layer.weight.data.numpy()), 0, 1
            if layer is model.lm_head and model.config.model_type == "gpt2":
                rows, means, spreads = levelled(rows)
            rows = as_held(rows) * spreads + means
            layer.weight = torch.nn.Parameter(torch.tensor(turn(rows)))  # a tied embedding stays as it is
    for name, stack in model.named_parameters():
        if ".experts." in name:
            stack.data = torch.tensor(np.array([as_held(rows) for rows in stack.data.numpy()]))
    return model


def overflowing_model():
    """Only token 7 has anything in channel 0, which the first layer's values take beyond float16."""
    model = tiny_model()
    model.model.embed_tokens.weight.data[:, 0] = 0
    model.model.embed_tokens.weight.data[7, 0] = 10
    model.model.layers[0].input_layernorm.weight.data[0] = 1
    model.model.layers[0].self_attn.v_proj.weight.data[:, 0] = 6e4
    return model


def save_checkpoint(folder, model, tokenizer=None, **saving):
    model.save_pretrained(folder, **saving)
    (tokenizer or byte_tokenizer()).save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def edit_json(path, remove=(), **changes):
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in content.items() if key not in remove}))


def edit_manifest(bundle, **changes):
    """As if the exporter had written it so."""
    fields = json.loads((bundle / "manifest.json").read_text()) | changes
    edit_json(bundle / "manifest.json", **fields | {"checksum": checksum_of(fields)})


def make_bundle(destination, target, draft=None, precision="fp32", force=False, warm=False, **settings):
    """In the very precision that is asked for: a repair by export would leave that untested."""
    notes = []
    settings = ExportSettings(str(target), draft and str(draft), precision=precision, warm=warm, **settings)
    with mock.patch.object(reference, "_FEWEST_COUNTED", math.inf):  # random weights' top tokens tie, so KL decides
        assert not export(settings, destination, force, announce=notes.append).target.needs_float32_cache
    assert not [note for note in notes if "Exporting it again" in note]
    return destination


def open_target(bundle, role="target", sequences=1):
    graph = manifest_as_run(open_bundle(bundle).manifest).graphs[role]
    return host_backend(bundle, graph, open_cpu_session(bundle, graph, threads=2), sequences)


def reference_logits(model, ids):
    with torch.inference_mode():
        return model(torch.tensor([ids])).logits[0].numpy()


def reference_tokens(model, ids, count, **options):
    inputs = torch.tensor([ids])
    output = model.generate(
        inputs, attention_mask=torch.ones_like(inputs), max_new_tokens=count, do_sample=False, **options
    )
    return output[0, len(ids) :].tolist()


def assert_matches(checkpoint, model=None, **settings):
    """Exports it beside itself. Its logits, over three prefill chunks, and its greedy tokens are transformers'."""
    model = model or transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    ids = np.random.default_rng(0).integers(VOCABULARY, size=150).tolist()
    with foredraft.Generator(make_bundle(checkpoint.parent / "out", checkpoint, **settings), threads=2) as generator:
        logits = generator.logits(ids)
        assert logits.dtype == np.float32
        np.testing.assert_allclose(logits, reference_logits(model, ids), atol=1e-3, rtol=0)
        assert generator.generate(ids[:70], max_tokens=20).token_ids == reference_tokens(model, ids[:70], 20)


def assert_right(model, prompt, result):
    """A greedy result with `logprobs` has transformers' tokens and log probabilities."""
    expected = (
        torch.tensor(reference_logits(model, prompt + result.token_ids)).log_softmax(1).numpy()[len(prompt) - 1 : -1]
    )
    assert result.token_ids == expected.argmax(axis=1).tolist()
    assert [entry.logprob for entry in result.logprobs] == pytest.approx(expected.max(axis=1), abs=1e-3)


def path_to(node, parents):
    return [] if node < 0 else [*path_to(parents[node], parents), node]


def run_pass(backend, *fields):
    """For the first sequence alone."""
    return backend.forward({0: ForwardInput(*fields)})[0]


def run_chain(backend, start, tokens, num_logits=1):
    """And commit it."""
    scores = run_pass(backend, *ForwardInput.chain(start, tokens, num_logits))
    backend.commit(0, start, range(len(tokens)))
    return scores


def check_tree_passes(backend, model, random, nodes, rounds, tie=0.0, prompt=None):
    """Prefill, then trees and commits in turn. Returns the largest difference from transformers at any node.

    The argmax must be transformers', or within `tie` of it. A recurrent model gets chains, and keeps a part of each.
    """
    vocabulary = backend.limits.vocabulary
    committed = random.integers(vocabulary, size=prompt or random.integers(0, 9)).tolist()
    for first in range(0, len(committed), backend.limits.widest_prefill):
        run_chain(backend, first, committed[first : first + backend.limits.widest_prefill])
    worst, is_recurrent = 0.0, isinstance(backend.states, RecurrentStates)
    for _ in range(rounds):
        tokens = random.integers(vocabulary, size=nodes).tolist()
        parents = [int(random.integers(-1, node)) for node in range(nodes)]
        last_kept = nodes - 1
        if is_recurrent:
            parents, last_kept = range(-1, nodes - 1), int(random.integers(nodes))
        scores = run_pass(backend, len(committed), tokens, parents, nodes, (nodes - 1) * is_recurrent)
        references = {}
        for leaf in set(range(nodes)) - set(parents):
            path = path_to(leaf, parents)
            rows = reference_logits(model, committed + [tokens[n] for n in path])[len(committed) :]
            references.update(zip(path, rows, strict=True))
        for node in range(nodes):
            expected = references[node]
            worst = max(worst, np.abs(scores.logits(node) - expected).max())
            assert expected[scores.top_ids[node, 0]] >= expected.max() - tie
        path = path_to(last_kept, parents)
        backend.commit(0, len(committed), path)
        committed += [tokens[node] for node in path]
    return worst


@dataclass
class ArrayScores:
    all_logits: np.ndarray
    finite = True
    cold = False
    logsumexp = features = None

    def __post_init__(self):
        self.top_ids = np.argsort(-self.all_logits, axis=1, kind="stable")[:, :8]
        self.top_logits = np.take_along_axis(self.all_logits, self.top_ids, axis=1)

    def logits(self, row):
        return self.all_logits[row]


class ScriptedBackend:
    """A model that is a function of the tokens which its cache really holds.

    `predict(tokens)` returns the next token, that and its logit, or logits by token; all other logits are 0.
    """

    per_pass = 1
    states = storage = cache_bytes = backlog = None

    def __init__(self, predict, context, sequences=1):
        self.limits = Limits(VOCABULARY, context, 64, takes_trees=True, sequences=sequences)
        self.predict = predict
        self.committed = [[] for _ in range(sequences)]
        self.last = {}

    def open(self, sequence):
        assert sequence < self.limits.sequences

    def forward(self, passes):
        assert len(passes) <= self.per_pass
        self.last |= passes
        return {sequence: self._score(self.committed[sequence], *part) for sequence, part in passes.items()}

    def _score(self, committed, start, tokens, parents, num_logits, num_guesses, long_rope, images=None):
        assert start <= len(committed), "a pass builds on rows that were never committed"
        assert len(tokens) <= self.limits.widest_pass
        del committed[start:]
        logits = np.zeros((num_logits, VOCABULARY), np.float32)
        for row, node in enumerate(range(len(tokens) - num_logits, len(tokens))):
            sequence = committed + [tokens[n] for n in path_to(node, parents)]
            assert len(sequence) <= self.limits.context
            prediction = self.predict(sequence)
            if not isinstance(prediction, dict):
                prediction = dict([prediction if isinstance(prediction, tuple) else (prediction, 20)])
            logits[row, list(prediction)] = list(prediction.values())
        return ArrayScores(logits)

    def commit(self, sequence, start, rows):
        last = self.last.pop(sequence)  # once for a pass
        assert start == last.start and list(rows) == path_to(rows[-1] if rows else -1, last.parents)
        self.committed[sequence] += [last.tokens[row] for row in rows]

    def trim(self, sequence, slots):
        del self.committed[sequence][slots:]

    def close(self):
        pass


def invoke(*arguments, status=0, **keywords):
    result = CliRunner().invoke(cli.main, [str(a) for a in arguments], catch_exceptions=False, **keywords)
    assert result.exit_code == status, result.output
    return result


def skip_without_gpu(backend):
    if backend == "webgpu" and os.environ.get("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"):
        pytest.skip("WebGPU is set to take a software adapter")
    try:
        BACKENDS[backend].require()
        if backend.startswith("tensorrt"):
            library, target = choose_target(())
            library.check_version(backend)
            check_support_here(library, target)
    except foredraft.ForedraftError as error:
        pytest.skip(str(error))


def reciting(text):
    """A script that writes `text` after a prompt of one token, and then ends."""
    ids = encode(text)
    return lambda tokens: ids[len(tokens) - 1] if len(tokens) <= len(ids) else EOS


@functools.cache
def source_files(patterns):
    """The package's files that these glob patterns name. Each must name some, or a rename would thin a test."""
    found = set()
    for pattern in patterns:
        matches = list(Path(foredraft.__path__[0]).glob(pattern))
        assert matches, f"{pattern} matches no file of the package"
        found.update(map(str, matches))
    return found


def interrupted(call, files, nth):
    """Raises KeyboardInterrupt at the nth line that `call` runs in the package's `files`. False if it ran fewer."""
    chosen = source_files(files)
    lines = itertools.count(1)

    def interrupt(frame, event, argument):
        if frame.f_code.co_filename not in chosen:
            return None
        if event == "line" and next(lines) == nth:
            raise KeyboardInterrupt
        return interrupt

    previous = sys.gettrace()
    sys.settrace(interrupt)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
    return False


def together(generator, calls):
    """The result or the error of each (prompt, options). All are in the queue, in order, before the first pass."""

    async def joined(stream):
        chunks = [chunk async for chunk in stream]
        ids, last = [token for chunk in chunks for token in chunk.token_ids], chunks[-1]
        logprobs = [entry for chunk in chunks for entry in chunk.logprobs or ()] or None
        text, reasoning = ("".join(getattr(chunk, name) for chunk in chunks) for name in ("text", "reasoning"))
        return foredraft.Result(
            text, ids, last.finish_reason, logprobs, last.stats, reasoning, chunks[0].prompt_logprobs
        )

    async def run():
        with pipeline(generator).dispatcher.between_passes():
            tasks = [asyncio.create_task(joined(generator.astream(prompt, **options))) for prompt, options in calls]
            await asyncio.sleep(0)
        return await asyncio.gather(*tasks, return_exceptions=True)

    return asyncio.run(run())


def backends_of(generator):
    """The target's, and the draft's if there is one."""
    return list(pipeline(generator).models.values())


def target_of(generator):
    return pipeline(generator).models["target"]


def fail_after(generator, count):
    """Makes the target's passes raise ZeroDivisionError, after so many more."""
    target, passes = target_of(generator), iter(range(count))
    forward = type(target).forward
    target.forward = lambda parts: 1 / 0 if next(passes, None) is None else forward(target, parts)


def pipeline(generator):
    return generator.pipeline if isinstance(generator, InstrumentedGenerator) else pipeline_of(generator)


def sequence_of(generator):
    """The sequence slot that a lone request gets."""
    return pipeline(generator).first_sequence


class SimulatedClock:
    """Makes a generator's passes take given times, as functions of their rows. Records the target's widths."""

    def __init__(self, generator, target_cost, draft_cost=None, memoized=False):
        """If `memoized`, the models run each sequence once, however often the loop asks for it."""
        self.now = 0.0
        self.widths = []
        self.trees = 0  # target passes that were no chain
        costs = {"target": target_cost, "draft": draft_cost}
        models = dict(pipeline(generator).models)
        wrap_head = None
        if memoized:
            models["target"] = MemoizedBackend(models["target"], "target")
            wrap_head = functools.partial(MemoizedHead, target=models["target"])
        if memoized and not models["draft"].limits.is_head:
            models["draft"] = MemoizedBackend(models["draft"], "draft")
        timed = {role: _TimedBackend(backend, self, role, costs[role]) for role, backend in models.items()}
        pipeline(generator).decode_with(timed, lambda: self.now, wrap_head)


class _TimedBackend:
    """For one sequence."""

    def __init__(self, backend, clock, role, cost):
        self.limits = replace(backend.limits, sequences=1, spare_sequences=0)
        self._backend, self._clock, self._role, self._cost = backend, clock, role, cost

    def __getattr__(self, name):
        return getattr(self._backend, name)

    def forward(self, passes):
        part = passes[0]
        self._clock.now += self._cost(len(part.tokens))
        if self._role == "target":
            self._clock.widths.append(part.num_logits)
            self._clock.trees += list(part.parents) != list(range(-1, len(part.tokens) - 1))
        return self._backend.forward(passes)
