"""Seeded properties of what a pass is given: masks written in part, padded shapes, and the record of the cache."""

import numpy as np
import pytest

from foredraft.engines.bundle import graph_io
from foredraft.engines.bundle.geometry import SPAN_BUCKET, plan_geometry
from foredraft.engines.inputs import PassInputs
from foredraft.engines.trt.buckets import (
    NARROW_ROWS,
    SPAN_STEP,
    Bucket,
    most_sequences,
    narrow_buckets,
    padded_rows,
    profile_for,
    profiles,
    span_for,
)
from foredraft.runtime.decoding.draft import Draft
from foredraft.runtime.decoding.model_runner import ModelRunner
from foredraft.runtime.decoding.passes import run
from support import ScriptedBackend, path_to


@pytest.mark.parametrize("seed", range(20))
def test_inputs_are_right_whatever_was_written_before(seed):
    random = np.random.default_rng(seed)
    padded, span, start = int(random.choice([1, 4, 16])), 512, 0
    geometry = plan_geometry(vocabulary=99, layers=1, kv_heads=1, head_size=2, context=span)
    axes = graph_io.axes(padded, span, padded)
    arrays = {t.name: np.full(t.sized(axes), 77, t.dtype) for t in graph_io.step_inputs(geometry)}
    inputs = PassInputs(arrays)
    for _ in range(40):
        start = int(np.clip(start + random.choice([1, 2, -3, 64, 65, -64, -65, 300, -300]), 0, span - padded))
        tokens = random.integers(99, size=random.integers(1, padded + 1)).tolist()
        parents = [int(random.integers(-1, node)) for node in range(len(tokens))]
        num_logits = int(random.integers(1, len(tokens) + 1))
        inputs.write(start, tokens, parents, num_logits)
        for row in range(padded):
            node = row if row < len(tokens) else 0
            path = path_to(node, parents)
            expected = np.full(span, graph_io.HIDDEN, np.float32)
            expected[[*range(start), *(start + n for n in path)]] = 0
            np.testing.assert_array_equal(arrays["mask"][0, 0, row], expected)
            assert (arrays["tokens"][0, row], arrays["positions"][0, row]) == (tokens[node], start + len(path) - 1)
        assert arrays["logit_rows"][:num_logits].tolist() == list(range(len(tokens) - num_logits, len(tokens)))
        assert arrays["logit_rows"].max() < len(tokens) and arrays["write_index"][0] == start


@pytest.mark.parametrize("kind", [{}, {"tree_mask": True}, {"tree_mask": True, "read_only_cache": True}], ids=str)
@pytest.mark.parametrize("context", [2, 63, 64, 255, 384, 1000, 4096, 32768])
def test_every_pass_has_a_bucket_that_holds_it_within_its_profile(context, kind):
    geometry = plan_geometry(
        vocabulary=9, layers=1, kv_heads=1, head_size=2, context=context, gpu_type="float16", **kind
    )
    random, captured, allowed = np.random.default_rng(context), set(), profiles(geometry)
    for start in [0, context - 1, *random.integers(context, size=600).tolist()]:
        num_logits = int(random.choice([1, 1, 2, 5, 17, 64]))
        rows = int(
            random.integers(num_logits, (geometry.widest_prefill if num_logits == 1 else geometry.widest_pass) + 1)
        )
        padded, padded_scored = padded_rows(geometry, NARROW_ROWS, rows, num_logits)
        lanes = range(random.integers(1, most_sequences(geometry) + 1) if padded <= 16 else 1)
        bucket = Bucket(lanes, padded, padded_scored, span_for(geometry, start, padded))
        least, _, most = allowed[profile_for(geometry, bucket)]
        assert all(least[axis] <= size <= most[axis] for axis, size in bucket.axes.items())
        assert rows <= bucket.rows and num_logits <= bucket.num_logits
        assert start + bucket.rows <= bucket.span <= geometry.capacity and bucket.span % SPAN_BUCKET == 0
        assert bucket.span == span_for(geometry, start - start % SPAN_STEP, padded)
        if not bucket.is_prefill:
            captured.add((bucket.rows, bucket.span))
        if padded <= 16:
            assert bucket in narrow_buckets(geometry, {}, [lanes])
    assert len(captured) <= (4 if kind == {"tree_mask": True} else 4 * (2 + np.log2(geometry.capacity / 256)))


@pytest.mark.parametrize("seed", range(20))
def test_the_cache_holds_the_sequence_as_lists_grow_and_take_turns(seed):
    random, seen = np.random.default_rng(seed), []
    model = ModelRunner(ScriptedBackend(lambda tokens: seen.append(tokens) or 0, context=9999), "target")
    sequences = [[1, 2], [1, 2], [2]]
    for _ in range(80):
        tokens = sequences[random.choice(3, p=[0.8, 0.1, 0.1])]
        tokens += random.integers(2, size=random.choice([0, 1, 2, 70], p=[0.2, 0.4, 0.35, 0.05])).tolist()
        guessed = random.integers(2, size=random.integers(3)).tolist()
        action = random.integers(5)
        if action == 0:
            run(model.prefill(tokens))
        if action in (0, 2):
            run(model.score_path(tokens, random.integers(2, size=random.integers(4)).tolist()))
            run(model.score_path(tokens, guessed))
        else:
            draft = Draft.chain(guessed)
            run(model.score(tokens, draft))
            model.keep(draft, range(random.integers(len(guessed) + 1)))
        assert seen[-1] == tokens + guessed
        if action == 1:
            model.forget()
