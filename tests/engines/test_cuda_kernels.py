"""Each CUDA kernel against numpy, at awkward sizes, and bit for bit across widths, trees, pages and batches.

The stand-in runs their own source on the CPU, with blocks and warps in shuffled orders. `-m gpu` runs them on a GPU.
"""

import itertools
import os
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
from scipy.special import expit, logsumexp, softmax

from cuda_rig import Rig, chain, describe, stored_matrix
from foredraft import ForedraftError
from foredraft.engines import cuda
from foredraft.engines.bundle import cuda_nodes, graph_io
from foredraft.engines.bundle.paging import lines_for
from foredraft.engines.cuda_kernels import product as product_module
from foredraft.engines.cuda_kernels.compiler import Kernel
from stand_in_driver import StandInDriver
from stand_in_kernels import SANITIZE, compile_for_the_host

TREE = [-1, 0, 0, 1, 1, 2, 3, 0, 6, 4, 8, 2, 10, -1, 13, 5]


@pytest.fixture(params=["stand-in", pytest.param("real", marks=pytest.mark.gpu)])
def rig(request, monkeypatch, tmp_path_factory):
    if request.param == "real":
        try:
            cuda.find_gpu("cuda")
        except ForedraftError as error:
            pytest.skip(str(error))
        monkeypatch.setenv("FOREDRAFT_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))
    else:
        StandInDriver(monkeypatch)
        compile_for_the_host(monkeypatch)
    with closing(cuda.Device()) as device, device:
        yield Rig(device)


@pytest.fixture
def random():
    return np.random.default_rng(0)


def each_tiling(monkeypatch):
    """Small matrices would get the smallest alone."""
    for wanted in product_module._TILINGS:
        monkeypatch.setattr(product_module.Product, "_fills_the_gpu", lambda _, each, rows, own=wanted: each == own)
        yield


def assert_close(found, expected, dtype):
    """To within the rounding of that type."""
    bound = {"float32": 2e-5, "float16": 2e-3, "bfloat16": 1.6e-2}[dtype]
    np.testing.assert_allclose(found.astype("f8"), expected, rtol=bound, atol=bound * np.abs(expected).mean())


def assert_same_bits(found, expected):
    np.testing.assert_array_equal(found.astype(np.float32), expected.astype(np.float32))
    assert np.isfinite(found.astype(np.float32)).all()


def rms_normed(x, weights, epsilon):
    return x / np.sqrt(np.square(x).mean(axis=-1, keepdims=True) + epsilon) * weights


FORMATS = {
    "fp16": ("float16", 16, 32, False),
    "bf16": ("bfloat16", 16, 32, False),
    "int8": ("float16", 8, 32, False),
    "int4": ("float16", 4, 32, False),
    "int4 with zero points": ("float16", 4, 32, True),
    "int8 with zero points in blocks of 16": ("float16", 8, 16, True),
}


@pytest.mark.matrix(quick="int4 with.*-24|fp16-45")
@pytest.mark.parametrize(("outputs", "inputs"), [(45, 24), (150, 1240)])
@pytest.mark.parametrize("stored", FORMATS)
def test_a_product_is_right_and_gives_a_row_the_same_bits_at_every_width(
    rig, random, monkeypatch, stored, outputs, inputs
):
    rig.dtype, *form = FORMATS[stored]
    attributes, weights, matrix = stored_matrix(random, rig.dtype, outputs, inputs, *form)
    bias, x = random.standard_normal(outputs, np.float32), rig.narrow(random.standard_normal((140, inputs)))
    product = rig.load(cuda_nodes.Product(**attributes, ending="wide", has_bias=1), **weights)
    whole = product("wide", x=x, bias=bias)
    assert_close(whole, x.astype("f8") @ matrix.T + bias, "float32")
    for rows in (slice(7, 8), slice(3, 11), slice(90, 109), slice(70, 137)):
        assert_same_bits(product("wide", x=x[rows], bias=bias), whole[rows])
    for _ in each_tiling(monkeypatch):
        assert_same_bits(product("wide", x=x[5:], bias=bias), whole[5:])
    picked = np.array([139, 0, 5], np.int64)
    assert_same_bits(product("wide", x=x, picked=picked, bias=bias), whole[picked])


@pytest.mark.matrix(quick="silu")
@pytest.mark.parametrize("activation", ["silu", "gelu"])
def test_a_norm_is_split_between_the_product_before_it_and_the_one_after(rig, random, monkeypatch, activation):
    width, inner, rows = 88, 52, 70
    attributes, weights, first = stored_matrix(random, rig.dtype, width, 40)
    before = rig.load(cuda_nodes.Product(**attributes, ending="residual"), **weights)
    attributes, weights, second = stored_matrix(random, rig.dtype, 2 * inner, width, 8)
    norm = {"is_normed": 1, "epsilon": 0.1, "norm_scale": 4.0}
    after = rig.load(cuda_nodes.Product(**attributes, **norm, ending=f"{activation}_gate"), **weights)
    x, residual = rig.narrow(random.standard_normal((rows, 40))), random.standard_normal((rows, width), np.float32)
    norm_weights, scales = random.uniform(0, 1, width).astype(np.float32), rig.narrow(random.uniform(1, 2, inner))

    def both(rows):
        given = {"x": x[rows], "residual": residual[rows], "norm_weights": norm_weights}
        total, weighted, squares = before("wide", "narrow", "squares", **given)
        return total, after("narrow", x=weighted, x_squares=squares, output_scales=scales)

    total, hidden = both(slice(None))
    assert_close(total, x.astype("f8") @ first.T + residual, "float32")
    gate, value = np.split(rms_normed(total, 4 * norm_weights, 0.1) @ second.T, 2, axis=1)
    logit = gate if activation == "silu" else np.sqrt(8 / np.pi) * (gate + 0.044715 * gate**3)
    np.testing.assert_allclose(hidden, gate * expit(logit) * value * scales, rtol=5e-3, atol=0.02)
    for some in itertools.chain([slice(69, 70), slice(2, 15)], (slice(1, 70) for _ in each_tiling(monkeypatch))):
        for found, expected in zip(both(some), (total, hidden), strict=True):
            assert_same_bits(found, expected[some])


class Layer:
    """One attention layer on the kernels, and in numpy. Its pages have another layer's lines first."""

    def __init__(self, rig, random, heads, kv_heads, head_size, slots, norms=0, whole=0, **attention):
        self._rig, self._counts, self._size = rig, (heads, kv_heads), head_size
        self._norms, self._whole, self._attention = norms, whole, attention
        self.inputs = 24
        layer = {"heads": heads, "kv_heads": kv_heads, "head_size": head_size, "first_line": 1}
        attributes, weights, self._matrix = stored_matrix(random, rig.dtype, (heads + 2 * kv_heads) * head_size, 24)
        self._normed_heads = heads + (norms - 1) * kv_heads if norms else 0
        self._norm_weights = random.uniform(0.5, 2, (self._normed_heads, head_size)).astype(np.float32)
        if norms:
            self._project = rig.load(cuda_nodes.Product(**attributes, ending="wide"), **weights)
            self._heads = rig.load(
                cuda_nodes.Heads(**layer, normed_heads=self._normed_heads, is_whole=whole, epsilon=0.01)
            )
        else:
            self._project = rig.load(cuda_nodes.Product(**attributes, **layer, ending="to_heads"), **weights)
        self._attend = rig.load(cuda_nodes.Attention(**layer, scale=head_size**-0.5, **attention))
        frequencies = np.stack([100.0 ** -np.linspace(0, 1, head_size // 2), np.full(head_size // 2, 1.2)], axis=1)
        frequencies[-2:] = 0, 1
        self._turning = {
            "frequencies": frequencies[None].astype(np.float32),
            "query_scales": np.linspace(1, 2, slots).astype(np.float32),
            "key_centre": random.standard_normal((kv_heads, head_size), np.float32),
        }
        self._output_scales = rig.narrow(random.uniform(1, 2, heads * head_size))
        self._pages = rig.put(rig.page_table(2, slots, 1 + 2 * kv_heads * lines_for(head_size)))

    def run(self, x, parts, padding=0):
        placing = describe(parts, padding) | {"pages": self._pages}
        x = np.pad(x, ((0, padding), (0, 0)))
        if self._norms:
            given = {"projected": self._project("wide", x=x), "norm_weights": self._norm_weights}
            queries = self._heads("narrow", **given, **placing, **self._turning)
        else:
            queries = self._project("narrow", x=x, **placing, **self._turning)
        results = self._attend("results", queries=queries, output_scales=self._output_scales, **placing)
        assert not results[len(x) - padding :].astype(np.float32).any()
        return results[: len(x) - padding]

    def expected(self, x):
        (heads, kv_heads), size, count = self._counts, self._size, len(x)
        projected = (x.astype("f8") @ self._matrix.T).reshape(count, -1, size)
        parts = np.split(projected, [heads, heads + kv_heads], axis=1)
        for part, weights in zip(
            parts[: self._norms], np.split(self._norm_weights, [heads, heads + kv_heads]), strict=False
        ):
            flat = part.reshape(count, 1, -1) if self._whole else part
            part[:] = rms_normed(flat, 1, 0.01).reshape(part.shape) * weights
        frequencies, magnitudes = self._turning["frequencies"][0].T
        turns = np.exp(1j * np.outer(np.arange(count, dtype=np.float32), frequencies).astype("f8")) * magnitudes
        queries, keys = ((part[..., : size // 2] + 1j * part[..., size // 2 :]) * turns[:, None] for part in parts[:2])
        keys, values = (part.repeat(heads // kv_heads, axis=1) for part in (keys, parts[2]))
        scores = np.einsum("qhc,khc->hqk", queries, keys.conj()).real * size**-0.5
        scores *= self._turning["query_scales"][:count, None]
        behind = np.subtract.outer(np.arange(count), np.arange(count))
        hidden = (behind >= self._attention.get("window", count)) | (behind < 0) & self._attention.get("is_causal", 1)
        hidden[:, : self._attention.get("first_seen", 0)] = True
        weights = np.where(hidden, 0, softmax(np.where(hidden, -1e9, scores), axis=2))
        return np.einsum("hqk,khc->qhc", weights, values).reshape(count, -1) * self._output_scales.astype("f8")


LAYERS = {  # heads, key heads, head size; the cached tokens, at whose end a tree crosses a page and a span; the rest
    "small heads": (6, 2, 24, 253, {}),
    "heads of 64": (3, 1, 64, 509, {"first_seen": 1}),
    "many key heads and spans": (8, 8, 8, 2301, {"window": 300}),
    "normed heads of 128": (2, 1, 128, 253, {"norms": 2}),
    "heads of 96 in a window": (1, 1, 96, 253, {"window": 9, "norms": 2, "whole": 1}),
    "heads of 256 with normed values": (2, 1, 256, 141, {"norms": 3}),
    "more than 16 heads to a key": (18, 1, 10, 141, {}),
    "bf16": (2, 2, 32, 253, {}),
}


@pytest.mark.matrix(quick="small")
@pytest.mark.parametrize("kind", LAYERS)
def test_attention_is_right_and_a_row_has_the_same_bits_in_any_chunk_tree_or_batch(rig, random, kind):
    *heads, cached, settings = LAYERS[kind]
    rig.dtype = "bfloat16" if kind == "bf16" else "float16"
    layer = Layer(rig, random, *heads, cached + len(TREE), **settings)
    x = rig.narrow(random.standard_normal((cached + len(TREE), layer.inputs)))
    prompt, guesses = x[:cached], x[cached:]
    whole = layer.run(prompt, [(0, 0, chain(cached))], padding=3)
    expected = layer.expected(prompt)
    assert np.abs(whole.astype("f8") - expected).max() < (0.3 if kind == "bf16" else 0.04)
    assert np.linalg.norm(whole.astype("f8") - expected) < (0.02 if kind == "bf16" else 0.003) * np.linalg.norm(
        expected
    )

    # Another sequence reads the same prompt in other chunks, the last of them beside the first one's tree.
    cut = cached - 5
    assert_same_bits(layer.run(prompt[:3], [(1, 0, chain(3))]), whole[:3])
    assert_same_bits(layer.run(prompt[3:cut], [(1, 3, chain(cut - 3))]), whole[3:cut])
    together = layer.run(x[cut:], [(1, cut, chain(5)), (0, cached, TREE)], padding=2)
    assert_same_bits(together[:5], whole[cut:])

    paths = []
    for node, parent in enumerate(TREE):
        paths.append([*(paths[parent] if parent >= 0 else []), node])
    for path in sorted(paths):  # so that each finds its ancestors in the slots before it
        alone = layer.run(guesses[path[-1:]], [(1, cached + len(path) - 1, [-1])])
        assert_same_bits(alone[0], together[5 + path[-1]])


@pytest.mark.slow
def test_attention_keeps_its_bits_where_a_gpu_has_registers_for_fewer_reads_at_once(rig, monkeypatch):
    def attend():
        random = np.random.default_rng(0)
        layer = Layer(rig, random, 2, 1, 128, 150)
        return layer.run(rig.narrow(random.standard_normal((150, layer.inputs))), [(0, 0, chain(150))])

    def halved(*given, **macros):
        if "AT_ONCE" in macros:
            lowered.append(macros := macros | {"AT_ONCE": macros["AT_ONCE"] // 2})
        return kernel_of(*given, **macros)

    expected, kernel_of, lowered = attend(), Kernel.of, []
    monkeypatch.setattr(Kernel, "of", halved)
    assert_same_bits(attend(), expected)
    assert lowered


def test_rows_that_are_not_causal_see_their_whole_pass(rig, random):
    layer = Layer(rig, random, 2, 1, 16, 40, is_causal=0)
    x = rig.narrow(random.standard_normal((37, layer.inputs)))
    layer.run(x[:30], [(0, 0, chain(30))])
    np.testing.assert_allclose(layer.run(x[30:], [(0, 30, chain(7))], 1), layer.expected(x)[30:], atol=0.02)


def test_rope_is_exact_far_into_a_context_and_takes_each_row_s_own_factors(rig, random):
    heads = rig.load(cuda_nodes.Heads(heads=1, head_size=8, normed_heads=0, epsilon=0.0))
    frequencies = np.stack([random.uniform(0, 1, (2, 4)), np.ones((2, 4))], axis=2).astype(np.float32)
    positions, is_long = np.array([0, 77, 131071, 999999]), np.array([0, 1, 0, 1], np.float32)
    x = random.standard_normal((4, 8), np.float32)
    found = heads("narrow", projected=x, positions=positions, frequencies=frequencies, long_rope=is_long)
    angles = positions.astype(np.float32)[:, None] * frequencies[is_long.astype(int), :, 0]
    assert_close(found, ((x[:, :4] + 1j * x[:, 4:]) * np.exp(1j * angles.astype("f8"))).view("f8"), "float16")


@pytest.mark.parametrize("width", [40, 600])
def test_a_norm_with_all_its_parts_and_with_none(rig, random, width):
    table, picked = rig.narrow(random.standard_normal((9, width))), np.array([[8, 0, 8]])
    inner, outer, residual = random.standard_normal((3, width), np.float32)
    norm = rig.load(cuda_nodes.Norm(width=width, scale=3.0, output_epsilon=0.5, epsilon=0.25))
    given = {"output_weights": inner, "weights": outer, "residual": np.tile(residual, (1, 3, 1))}
    total, normed = norm("total", "normed", x=table, picked=picked, **given)
    assert_close(total, rms_normed(3 * table[picked].astype("f8"), inner, 0.5) + residual, "float32")
    assert_close(normed, rms_normed(total, outer, 0.25), "float16")
    assert_close(norm("total", x=table), 3 * table.astype("f8"), "float32")


@pytest.mark.matrix(quick="2500")
@pytest.mark.parametrize("width", [3, 70, 2500, 49155])
def test_a_summary_has_the_largest_logits_in_order_however_they_lie(rig, random, width):
    top = min(64, width)
    rows = [random.standard_normal(width) * 5, np.zeros(width), np.arange(width) / 99, random.integers(3, size=width)]
    rows.append(np.where(np.arange(width) % 1024 < 500, np.arange(width), -1) / 99)  # the largest crowd a few threads
    logits = np.array([*rows, rows[0]], np.float32)
    logits[-1, -1] = np.nan
    summary = rig.load(cuda_nodes.Summary(width=width, top=top))
    ids, largest, sums, totals = summary("top_ids", "top_logits", "sums", "logsumexp", logits=logits)
    logits = logits[:-1]
    np.testing.assert_array_equal(ids[:-1], np.argsort(-logits, kind="stable")[:, :top])
    np.testing.assert_array_equal(largest[:-1], -np.sort(-logits)[:, :top])
    assert_close(totals[:-1], logsumexp(logits.astype("f8"), axis=1), "float32")
    assert np.isfinite(sums).tolist() == [True] * 5 + [False]


def test_a_summary_spreads_a_draft_s_logits_over_the_vocabulary(rig, random):
    ids, logits = np.sort(random.permutation(1500)[:90]), random.standard_normal((2, 90), np.float32)
    columns, expected = np.full(1500, 90, np.int32), np.full((2, 1500), graph_io.LEFT_OUT, np.float32)
    columns[ids], expected[:, ids] = np.arange(90), logits
    summary = rig.load(cuda_nodes.Summary(width=90, top=64))
    top_ids, spread = summary("top_ids", "all_logits", logits=logits, ids=ids, columns=columns)
    np.testing.assert_array_equal(spread, expected)
    np.testing.assert_array_equal(top_ids, np.argsort(-expected)[:, :64])


def test_hidden_states_are_recalled_by_slot_or_by_parent(rig, random):
    pages, states = rig.put(rig.page_table(2, 70, 10)), random.standard_normal((7, 300), np.float32)
    row_table = describe([(1, 62, [-1, 0, 0, 2]), (0, 0, chain(2))], padding=1)["row_table"]
    rig.load(cuda_nodes.Keep(scale=0.25))(states=states, row_table=row_table, pages=pages)
    recall = rig.load(cuda_nodes.Recall(width=280, scale=4.0, is_bfloat16=0))
    found = recall("states", row_table=row_table, pages=pages, slots=np.array([65, 62, 63, 128, 1, 0, 0]))[0]
    assert_close(found[[0, 1, 2, 4, 5]], states[[3, 0, 1, 5, 4], :280], "float16")
    assert not found[[3, 6]].any()  # a slot with no page, and a row of padding
    assert_close(recall("states", row_table=row_table, pages=pages)[0, 1:6], states[[0, 0, 2, 4, 4], :280], "float16")


@pytest.mark.matrix(quick="4-1")
@pytest.mark.parametrize(("bits", "renormalizes"), [(4, 1), (16, 0)])
def test_experts_are_right_and_a_row_has_the_same_bits_among_any_others(rig, random, bits, renormalizes):
    width, inner, count, chosen, rows = 72, 40, 35, 3, 60
    router = random.standard_normal((width, count), np.float32) / 4
    router[0, :2] = 2  # with the column of ones, these two get more rows than one job holds
    x = rig.narrow(random.standard_normal((rows, width)))
    x[:, 0] = 2
    attributes, weights, first = stored_matrix(random, rig.dtype, 2 * inner, width, bits, experts=count)
    expand = rig.load(cuda_nodes.Product(**attributes, repeats=chosen, ending="silu_gate"), **weights)
    attributes, weights, second = stored_matrix(random, rig.dtype, width, inner, bits, experts=count)
    contract = rig.load(cuda_nodes.Product(**attributes, ending="wide"), **weights)
    score = rig.load(cuda_nodes.ExactProduct())
    route = rig.load(cuda_nodes.Route(experts=count, chosen=chosen, renormalizes=renormalizes))
    mix = rig.load(cuda_nodes.Norm(width=width, is_wide=1, chosen=chosen))

    def run(x, padding):
        row_table = describe([(0, 0, chain(len(x)))], padding)["row_table"]
        x = np.pad(x, ((0, padding), (0, 0)))
        logits = score("wide", x=x.astype(np.float32), weights=router)
        shares, jobs = route("shares", "jobs", logits=logits, row_table=row_table)
        results = contract("wide", x=expand("narrow", x=x, jobs=jobs), jobs=jobs)
        return mix("total", x=results, shares=shares)

    shares = softmax(x.astype("f8") @ router, axis=1)
    shares[shares < np.sort(shares)[:, -chosen, None]] = 0
    shares /= shares.sum(axis=1, keepdims=True) if renormalizes else 1
    both = (x.astype("f8") @ first.T).reshape(rows, count, inner, 2)
    hidden = both[..., 0] * expit(both[..., 0]) * both[..., 1]
    expected = np.einsum("rei,ewi,re->rw", hidden, second.reshape(count, width, inner), shares)
    whole = run(x, 2)
    np.testing.assert_allclose(whole[:rows], expected, atol=3e-3)
    assert not whole[rows:].any()
    assert_same_bits(run(x[17:18], 0), whole[17:18])


@pytest.mark.slow
def test_no_kernel_reads_or_writes_out_of_bounds():
    """The quick cases of this file again, under the address sanitizer."""
    library = subprocess.run(["g++", "-print-file-name=libasan.so"], capture_output=True, text=True, check=True)
    preloaded = f"{library.stdout.strip()} libstdc++.so.6"
    environment = os.environ | {"LD_PRELOAD": preloaded, "ASAN_OPTIONS": "detect_leaks=0", SANITIZE: "1"}
    options = ["-q", "-s", "-p", "no:cacheprovider", "--noconftest", "-o", "addopts=", "-W", "ignore"]
    quick = "stand-in and (24 or 1240 and int8 and points or small or silu or 2500 or not (product or attention or "
    quick += "split or however or bounds))"
    done = subprocess.run(
        [sys.executable, "-m", "pytest", __file__, *options, "-k", quick],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
