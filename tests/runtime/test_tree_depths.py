"""A draft model, and on a GPU an EAGLE-3 head, scores several nodes of a tree in one pass."""

import json
import shutil
import zlib
from dataclasses import replace

import numpy as np
import pytest
from test_proposer import counting

from foredraft import Generator
from foredraft.engines.bundle.reader import open_bundle
from foredraft.runtime.decoding.passes import run
from foredraft.runtime.decoding.token_sequence import TokenSequence
from foredraft.runtime.diagnostics.instrumented import InstrumentedGenerator
from heads import check_depths, check_head, deep_model
from support import (
    BOS,
    SimulatedClock,
    backends_of,
    edit_manifest,
    encode,
    path_to,
    pipeline,
    reference_tokens,
    sequence_of,
)

PROMPT = encode("the cat in the hat and the rat in the vat")


def by_depth(generator):
    """Makes a scripted draft grow trees even when it drafts alone, as a GPU's does."""
    for model in backends_of(generator):
        model.limits = replace(model.limits, cheap_rows=True)
    pipeline(generator).decode_with(pipeline(generator).models)
    return generator


def torn(tokens):
    """The right token is a close second at half of the places."""
    right, wrong = (8, 7.9) if zlib.crc32(b"coin %d" % len(tokens)) % 2 else (7.9, 8)
    return {counting(tokens): right, 99: wrong}


def record_depths(generator):
    """For each pass of the target: the depth of its tree, and the position that each draft pass before it scored."""
    (target, draft), steps, positions = backends_of(generator), [], []

    def verify(passes, forward=target.forward):
        parents = passes[0].parents
        steps.append((max(len(path_to(row, parents)) for row in range(len(parents))) - 1, positions.copy()))
        positions.clear()
        return forward(passes)

    def guess(passes, forward=draft.forward):
        start, tokens, parents, *_ = passes[0]
        positions.append(start + len(path_to(len(tokens) - 1, parents)))
        return forward(passes)

    target.forward, draft.forward = verify, guess
    return steps


@pytest.mark.parametrize("options", [{"draft_tokens": 14}, {"speculate": "model"}, {}], ids=str)
def test_a_step_takes_at_most_one_draft_pass_for_each_depth(scripted, options):
    generator = by_depth(scripted(counting, torn))
    clock = SimulatedClock(generator, lambda rows: 10, lambda rows: 1)
    steps = record_depths(generator)
    result = generator.generate([BOS], max_tokens=200, **options)
    assert result.token_ids == [counting([0] * (1 + index)) for index in range(200)]
    for depth, positions in steps:
        assert len(positions) <= depth + 1  # the last may have found no node that is worth a row
    assert clock.trees > 20 and result.stats.drafted > 2.5 * sum(len(positions) for _, positions in steps)


@pytest.mark.parametrize(("draft_cost", "least_gain"), [(1, 1.15), (30, 0.97)])
def test_pricing_passes_beats_pricing_nodes_and_still_rests_a_dear_draft(scripted, draft_cost, least_gain):
    def seconds(generator, node_by_node=False, **options):
        clock = SimulatedClock(generator, lambda rows: 10, lambda rows: draft_cost)
        if node_by_node:
            sequence_of(generator).proposer.neural.tree = None
        generator.generate([BOS], max_tokens=300, **options)
        return clock.now

    ours = seconds(by_depth(scripted(counting, torn)))
    assert seconds(scripted(counting, torn), node_by_node=True) / ours > least_gain
    assert seconds(scripted(counting, torn), speculate="off") / ours > 0.95


def test_trees_stop_at_the_end_of_the_context(scripted):
    generator = by_depth(scripted(counting, torn, context=40))
    assert len(generator.generate([BOS], draft_tokens=14).token_ids) == 39


@pytest.mark.parametrize("backend", ["cpu", "webgpu", "tensorrt"])
def test_a_draft_models_tree_has_the_scores_of_its_chains(request, bundles, gpu_bundles, built_bundles, model, backend):
    if backend == "webgpu":
        request.getfixturevalue("software_webgpu")
    if backend == "tensorrt":
        request.getfixturevalue("stand_in")()
    bundle = built_bundles() if backend == "tensorrt" else gpu_bundles("webgpu", "fp32")
    with Generator(bundle, backend, threads=1) as generator, Generator(bundles["fp32"], threads=1) as other:
        drafter, random = sequence_of(generator).proposer.neural, np.random.default_rng(0)
        chains = sequence_of(other).proposer.neural

        def reference(tokens, path):
            return run(chains.scores(tokens, path)).logits(0)

        for step, tokens in enumerate([PROMPT, [*PROMPT, 5, 6, 7], list(range(100, 190))]):
            assert check_depths(drafter.tree, tokens, reference, random, skips=step == 1) < 1e-3

        steps = record_depths(generator)
        result = generator.generate(PROMPT, max_tokens=16, draft_tokens=10)
    assert result.token_ids == reference_tokens(model, PROMPT, 16)
    assert result.stats.drafted > 2 * sum(len(positions) for _, positions in steps)


@pytest.mark.parametrize("seed", range(4))
def test_nodes_of_any_depths_share_a_pass_and_have_the_scores_of_their_chains(bundles, seed):
    with Generator(bundles["int6"], threads=1) as generator, Generator(bundles["int6"], threads=1) as other:
        tree, chains = sequence_of(generator).proposer.neural.tree, sequence_of(other).proposer.neural
        random, tokens = np.random.default_rng(seed), TokenSequence(PROMPT)
        for _ in range(6):
            tree.clear()
            known = []
            for _ in range(4):
                paths = [] if known else [()]
                for _ in range(random.integers(1, 5)):
                    parents = known + paths
                    path = (*parents[-random.geometric(0.6) % len(parents)], int(random.integers(5, 9)))
                    paths += [path] * (path not in parents)
                if paths:
                    scores = run(tree.scores(tokens, paths))
                    for row, path in enumerate(paths):
                        assert (scores.logits(row) == run(chains.scores(tokens, path)).logits(0)).all()
                    known += paths
            tokens += [*known[random.integers(len(known))], int(random.integers(5, 9))]


def test_a_sampled_call_gets_the_tokens_of_plain_decoding_from_trees(gpu_bundles):
    with InstrumentedGenerator(gpu_bundles("webgpu", "fp32"), "cpu", threads=1) as bench:
        options = {"max_tokens": 60, "temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.2, "seed": 3}
        answer = bench.record(PROMPT, draft_tokens=10, **options)
        assert answer.result.token_ids == bench.generate(PROMPT, speculate="off", **options).token_ids
    assert any(list(step.accepted) != list(range(len(step.accepted))) for step in answer.steps)


def test_only_a_gpus_eagle3_graph_takes_trees_and_one_that_does_not_say_so_runs_chains(head_bundles, tmp_path):
    bundle, reference = head_bundles("eagle3", "webgpu")
    assert open_bundle(bundle).manifest.head.takes_trees
    assert not open_bundle(head_bundles("eagle3")[0]).manifest.head.takes_trees
    with Generator(bundle, "cpu", threads=1) as generator:
        steps = record_depths(generator)
        result = generator.generate(PROMPT, max_tokens=12, speculate="head", draft_tokens=12)
    assert result.token_ids == reference_tokens(deep_model(), PROMPT, 12)
    assert all(len(positions) <= depth + 1 for depth, positions in steps[2:])

    older = shutil.copytree(bundle, tmp_path / "older")
    draft = json.loads((older / "manifest.json").read_text())["draft"]
    edit_manifest(older, draft=draft | {"head": {"kind": "eagle3"}})
    with Generator(older, "cpu", threads=1) as generator:
        assert sequence_of(generator).proposer.neural.tree is None and check_head(generator, reference, steps=2) < 1e-3
