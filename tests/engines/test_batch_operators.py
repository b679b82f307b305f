"""The CPU's operators that are told the batch as data, one node at a time, against numpy and against each other."""

import numpy as np
import pytest
from scipy.special import softmax

from cuda_rig import chain, describe
from foredraft import ForedraftError
from foredraft.engines.bundle.geometry import MOST_UNSETTLED
from foredraft.engines.bundle.paging import LINE, PAGE, lines_for, pages_for
from foredraft.engines.kernels import library
from foredraft.exporter.graph.projections import rotation_factors
from foredraft.exporter.layers.rope import Rope
from support import path_to

ATTENTION_INPUTS = ("x", "row_table", "pages", "positions", "cosines", "sines")


class Cache:
    """Pages that start as NaN, each an allocation of its own."""

    def __init__(self, sequences, slots, lines):
        self._pages = [np.full(lines * PAGE * LINE, np.nan, np.float16) for _ in range(sequences * pages_for(slots))]
        self.table = np.array([page.ctypes.data for page in self._pages]).reshape(sequences, -1)


def placing(parts):
    return {name: array[None] for name, array in describe(parts).items()}


@pytest.mark.matrix(quick="^[0-7]$")
@pytest.mark.parametrize("seed", range(24))
def test_attention_is_numpys_and_has_the_same_bits_in_any_variant_tree_and_batch(run_node, monkeypatch, seed):
    random = np.random.default_rng(seed)
    kv_heads, sharing = int(random.integers(1, 4)), int(random.choice([1, 3, 8]))
    heads, size, window = kv_heads * sharing, int(random.choice([2, 16, 24, 64, 80, 256])), [0, 0, 5, 70][seed % 4]
    attributes = {"heads": heads, "kv_heads": kv_heads, "head_size": size, "first_line": 3, "window": window}
    attributes |= {"is_causal": 1, "first_seen": 0, "scale": size**-0.5}
    starts = [int(random.choice([0, 1, 50, 63, 64, 190])) for _ in range(3)]
    trees = [[int(random.integers(max(n - 3, -1), n)) for n in range(random.choice([1, 5, 20, 64]))] for _ in starts]
    texts = [random.normal(size=(s + len(t), heads + 2 * kv_heads, size)).astype("f4") for s, t in zip(starts, trees)]  # noqa: B905
    tables = rotation_factors(*Rope(tuple(random.uniform(0, 1, size // 2))).tables(256))

    def attend(cache, parts, rows):
        given = placing(parts) | {"pages": cache.table, "x": np.concatenate(rows).reshape(1, -1, rows[0][0].size)}
        given["cosines"], given["sines"] = (table[given["positions"]][:, :, None] for table in tables)
        return run_node("PagedAttention", ATTENTION_INPUTS, ["y"], given, **attributes)[0][0]

    def together():
        cache = Cache(3, 256, 3 + 2 * kv_heads * lines_for(size))
        prompts = [(seq_id, 0, chain(start)) for seq_id, start in enumerate(starts) if start]
        if prompts:
            attend(cache, prompts, [texts[seq_id][: starts[seq_id]] for seq_id, _, _ in prompts])
        parts = [(seq_id, starts[seq_id], trees[seq_id]) for seq_id in range(3)]
        return attend(cache, parts, [texts[seq_id][start:] for seq_id, start, _ in parts])

    found = together()
    for variant in library.variants()[1:]:
        monkeypatch.setenv(library.VARIABLE, variant)
        assert np.array_equal(together(), found), variant
    monkeypatch.delenv(library.VARIABLE)

    for start, tree, text, end in zip(starts, trees, texts, np.cumsum([len(tree) for tree in trees]), strict=True):
        x = np.concatenate([text[:start], text[start:][path_to(len(tree) - 1, tree)]])
        alone = attend(Cache(1, 256, 3 + 2 * kv_heads * lines_for(size)), [(0, 0, chain(len(x)))], [x])
        assert np.array_equal(alone[-1], found[end - 1])
        turned = x * tables[0][: len(x), None] + np.roll(x, size // 2, axis=2) * tables[1][: len(x), None]
        keys, values = turned[-window:, heads : heads + kv_heads], x[-window:, heads + kv_heads :]
        keys, values = (each.astype(np.float16).astype(float).repeat(sharing, axis=1) for each in (keys, values))
        weights = softmax(np.einsum("hc,shc->hs", turned[-1, :heads], keys) * size**-0.5, axis=1)
        np.testing.assert_allclose(found[end - 1], np.einsum("hs,shc->hc", weights, values).ravel(), atol=2e-5)


@pytest.mark.parametrize(
    ("name", "index", "value", "message"),
    [
        ("row_table", (0, 0, 3), 9, "parts don't add up"),
        ("row_table", (0, 0, 0), 2, "has no sequence"),
        ("row_table", (0, 1, 4), 1, "parent must come before"),
        ("positions", (0, 2), 70, "follow its parent's"),
        ("positions", (0, 0), 1 << 40, "position has no page"),
        ("pages", (0, 1), 0, "row has no page"),
    ],
)
def test_a_batch_that_would_reach_outside_its_pages_is_refused(run_node, name, index, value, message):
    cache = Cache(1, 128, 2)
    given = placing([(0, 62, [-1, 0, 0])]) | {"pages": cache.table, "x": np.ones((1, 3, 48), np.float32)}
    given[name][index] = value
    attributes = dict.fromkeys(("first_line", "window", "first_seen"), 0) | {"is_causal": 1, "scale": 1.0}
    with pytest.raises(ForedraftError, match=message):
        run_node("PagedAttention", ATTENTION_INPUTS, ["y"], given, heads=1, kv_heads=1, head_size=16, **attributes)


def test_the_angles_are_right_at_any_position(run_node):
    positions, frequencies = np.array([[0, 1, 4097, 131071, 1 << 20]]), np.geomspace(1, 1e-6, 9, dtype=np.float32)
    given = {"positions": positions, "frequencies": frequencies, "magnitudes": np.full(9, 1.5, np.float32)}
    angles = (positions.T.astype(np.float32) * frequencies).astype(float)
    found = run_node("Rotation", list(given), ["cosines", "sines"], given)
    expected = rotation_factors(1.5 * np.cos(angles), 1.5 * np.sin(angles))
    np.testing.assert_allclose(np.squeeze(found), expected, atol=2e-7)


@pytest.mark.parametrize(("key_heads", "key_size", "value_size"), [(0, 0, 0), (1, 8, 5), (2, 128, 80)])
def test_a_recurrent_layer_is_numpys_however_its_rows_are_replayed(
    run_node, monkeypatch, key_heads, key_size, value_size
):
    random, value_heads, length = np.random.default_rng(key_heads), 2 * key_heads, 40
    channels = 2 * key_heads * key_size + value_heads * value_size or 150
    x = random.normal(size=(length, channels + 2 * value_heads)).astype(np.float32)
    x[:, channels:] = np.hstack(
        [-random.uniform(0, 1, (length, value_heads)), random.uniform(0, 1, (length, value_heads))]
    )
    taps, bias = random.normal(size=(4, channels)).astype(np.float32), random.normal(size=channels).astype(np.float32)
    attributes = {"offset": 7, "recent_width": x.shape[1] + 3, "key_heads": key_heads, "key_size": key_size}

    def in_passes(*plans):
        """Each sequence's plan has the end of each pass, and how far that is settled."""
        size = 7 + (3 + MOST_UNSETTLED) * (x.shape[1] + 3) + value_heads * key_size * value_size
        memory, results = np.zeros((len(plans), size), np.float32), [[] for _ in plans]
        for number in range(len(plans[0])):
            spans = [(*(plan[number - 1] if number else (0, 0)), *plan[number]) for plan in plans]
            resumed = [
                (own.ctypes.data, start - before, settled - before)
                for own, (start, before, _, settled) in zip(memory, spans, strict=True)
            ]
            given = {"x": np.concatenate([x[start:end] for start, _, end, _ in spans])[None]}
            given["row_table"] = placing(
                [(n, start, chain(end - start)) for n, (start, _, end, _) in enumerate(spans)]
            )["row_table"]
            given |= {"resumed": np.array(resumed), "taps": taps, "bias": bias}
            rows = list(run_node("Recurrence", list(given), ["y"], given, **attributes)[0][0])
            for own, (start, _, end, _) in zip(results, spans, strict=True):
                own += [rows.pop(0) for _ in range(start, end)]
        return np.array(results)

    (whole,) = in_passes([(length, length)])
    for variant in library.variants():
        monkeypatch.setenv(library.VARIABLE, variant)
        assert np.array_equal(in_passes([(1, 0), (33, 1), (40, 20)], [(9, 9), (10, 9), (40, 40)]), [whole] * 2)

    padded = np.pad(x[:, :channels], ((3, 0), (0, 0))).astype(float)
    expected = sum(padded[tap : tap + length] * taps[tap] for tap in range(4)) + bias
    if key_heads:
        paired, values = np.split(expected / (1 + np.exp(-expected)), [2 * key_heads * key_size], axis=1)
        paired = paired.reshape(length, -1, key_size).repeat(2, axis=1)
        queries, keys = np.split(paired / np.sqrt(np.square(paired).sum(axis=2, keepdims=True) + 1e-6), 2, axis=1)
        state, expected = np.zeros((value_heads, key_size, value_size)), []
        for query, key, value, gates in zip(queries, keys, values, x[:, channels:], strict=True):
            state *= np.exp(gates[:value_heads, None, None])
            wrong = value.reshape(value_heads, -1) - np.einsum("hk,hkv->hv", key, state)
            state += np.einsum("hk,hv->hkv", key, wrong * gates[value_heads:, None])
            expected.append(np.einsum("hk,hkv->hv", query, state).ravel() * key_size**-0.5)
    np.testing.assert_allclose(whole, expected, atol=1e-5)


def test_spread_puts_each_logit_in_its_column_and_refuses_one_outside_the_row(run_node):
    x = np.random.default_rng(0).normal(size=(3, 4)).astype(np.float32)

    def spread(columns):
        given = {"x": x, "columns": np.array(columns, np.int32), "filler": np.array(-9, np.float32)}
        return run_node("Spread", list(given), ["y"], given, width=11)[0]

    expected = np.full((3, 11), -9, np.float32)
    expected[:, [10, 0, 4, 5]] = x
    assert np.array_equal(spread([10, 0, 4, 5]), expected)
    for columns, fault in (([0, 1, 2, 11], "beyond the width"), ([0, 1, 2, -1], "beyond the width"), ([0], "x must")):
        with pytest.raises(ForedraftError, match=fault):
            spread(columns)
