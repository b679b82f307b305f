"""The operators in C, one node at a time. numpy judges the scalar reference, and that judges the other variants."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from scipy.special import softmax

from foredraft import ForedraftError
from foredraft.engines.bundle.graph_io import HIDDEN
from foredraft.engines.kernels import compiler, library
from foredraft.exporter.quantization import quantize
from support import path_to

PRODUCT_INPUTS = ("x", "residual", "values", "scales", "low_bits", "zero_points", "input_scales", "norm_weights")
ATTENTION_INPUTS = ("x", "keys", "values", "last_slot", "mask", "cosines", "sines", "positions")
COMPARER = Path(__file__).with_name("compare_variants.c")


@pytest.fixture
def product(run_node):
    def run(case):
        tensors = {name: case.get(name) for name in PRODUCT_INPUTS}
        attributes = {name: case[name] for name in ("K", "rotation", "epsilon", "gate")}
        constants = case.get("constants", PRODUCT_INPUTS[2:])
        return run_node("Product", PRODUCT_INPUTS, ["y"], tensors, constants, **attributes)[0]

    return run


@pytest.fixture
def attention(run_node):
    def run(case):
        tensors = {name: case.get(name) for name in ATTENTION_INPUTS}
        outputs = case.get("outputs", ["y", "new_keys", "new_values"])
        return run_node("Attention", ATTENTION_INPUTS, outputs, tensors, heads=case["heads"], scale=0.3)

    return run


def product_case(random, bits, inputs, outputs, rows, block=32, zero_points=False):
    """A node's inputs and attributes, and the matrix that they stand for."""
    case = {"K": inputs, "rotation": len(quantize.rotation(inputs)), "epsilon": 0.0, "gate": "none"}
    case["x"] = random.normal(size=(1, rows, inputs)).astype(np.float32)
    weight = random.normal(size=(outputs, inputs)).astype(np.float32) / inputs**0.5
    if bits == 8:
        case["values"], case["scales"] = quantize.rotated_int8(weight)
        return case, case["values"] * case["scales"].astype(float)
    integers, case["scales"] = quantize.blocked(weight, bits, block, signed_scales=True)
    if bits == 6:
        case["values"], case["low_bits"] = quantize.pack_six_bits(integers, block)
    else:
        case["values"] = quantize.pack_unsigned(integers, 4, block)
    if zero_points:
        zeros = random.integers(16, size=case["scales"].shape).astype(np.uint8)
        case["zero_points"] = quantize.pack_nibbles(np.pad(zeros, ((0, 0), (0, zeros.shape[1] % 2))))
        integers = integers + 8.0 - np.repeat(zeros, block, axis=1)
    return case, (integers * np.repeat(case["scales"].astype(float), block, axis=1))[:, :inputs].T


def expected_product(case, matrix):
    x = case["x"].astype(float)
    if "norm_weights" in case:
        x = x / np.sqrt(np.square(x).mean(axis=-1, keepdims=True) + case["epsilon"]) * case["norm_weights"]
    hadamard = quantize.rotation(case["K"])
    y = ((x * case.get("input_scales", 1)).reshape(-1, len(hadamard)) @ hadamard).reshape(x.shape) @ matrix
    if case["gate"] != "none":
        first, second = np.split(y, 2, axis=-1)
        gelu = first / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (first + 0.044715 * first**3)))
        y = second * (gelu if case["gate"] == "gelu" else first / (1 + np.exp(-first)))
    return y + case.get("residual", 0)


@pytest.mark.parametrize("seed", range(30))
def test_every_variants_product_is_numpys_and_a_row_has_the_bits_that_it_has_alone(product, monkeypatch, seed):
    random = np.random.default_rng(seed)
    inputs = int(random.choice([1, 7, 40, 64, 200, 576, 2048]))
    outputs, rows = 2 * int(random.integers(1, 90)), int(random.choice([1, 2, 5, 13, 16, 64, 300]))
    bits, block = (4, 4, 6, 8)[seed % 4], int(random.choice([16, 32, 64, 128]))
    case, matrix = product_case(random, bits, inputs, outputs, rows, block, zero_points=seed % 4 == 1)
    case |= {"gate": str(random.choice(["none", "silu", "gelu"])), "epsilon": 0.5}
    results = outputs if case["gate"] == "none" else outputs // 2
    for name, shape in {"norm_weights": inputs, "input_scales": inputs, "residual": (1, rows, results)}.items():
        if random.integers(2):
            case[name] = random.uniform(0.5, 1.5, shape).astype(np.float32)

    found = {}
    for variant in library.variants():
        monkeypatch.setenv(library.VARIABLE, variant)
        found[variant] = product(case)
    expected = expected_product(case, matrix)
    # What rounding the rows to 8 bits explains.
    assert np.linalg.norm(found["scalar"] - expected) < 0.02 * np.linalg.norm(expected - case.get("residual", 0))
    assert all(np.array_equal(y, found["scalar"]) for y in found.values())
    monkeypatch.delenv(library.VARIABLE)
    row = int(random.integers(rows))
    alone = case | {name: case[name][:, row : row + 1] for name in ("x", "residual") if name in case}
    assert np.array_equal(product(alone)[0, 0], found["scalar"][0, row])


@pytest.mark.parametrize("gate", ["none", "silu"])
def test_an_overflow_reaches_its_own_row_alone_and_no_rows_or_zeros_give_the_same(product, gate):
    case, _ = product_case(np.random.default_rng(0), 6, 64, 6, 5)
    case["gate"] = gate
    case["x"][0, :3, 9] = np.nan, np.inf, -np.inf
    case["x"][0, 3] = 0
    y = product(case)[0]
    assert not np.isfinite(y[:3]).any() and not y[3].any() and np.isfinite(y[4]).all()
    assert product(case | {"x": case["x"][:, :0]}).shape == (1, 0, y.shape[1])


def floats(*shape):
    return np.zeros(shape, np.float32)


@pytest.mark.parametrize(
    ("bits", "change", "message"),
    [
        (4, {"x": floats(1, 2, 63)}, "x must be"),
        (4, {"x": floats()}, "x must be"),
        (4, {"K": 128}, "uint8 values must be"),
        (4, {"K": 0}, "must be positive"),
        (4, {"rotation": 48}, "`rotation` must"),
        (4, {"rotation": 128}, "`rotation` must"),
        (4, {"gate": "relu"}, "`gate` must"),
        (4, {"gate": "silu"}, "even number"),
        (4, {"values": np.zeros((5, 2, 12), np.uint8)}, "a block must"),
        (4, {"values": np.zeros((5, 32), np.uint8)}, "three axes"),
        (4, {"values": floats(5, 2, 16)}, "three axes"),
        (4, {"values": np.zeros((0, 2, 16), np.uint8)}, "not be empty"),
        (4, {"constants": ["scales"]}, "must be constants"),
        (4, {"scales": floats(5)}, "scales of uint8"),
        (4, {"zero_points": np.zeros((4, 1), np.uint8)}, "zero points must"),
        (4, {"input_scales": floats(63)}, "input scales must"),
        (4, {"norm_weights": floats(1, 64)}, "norm weights must"),
        (4, {"residual": floats(1, 1, 5)}, "the residual must"),
        (6, {"low_bits": np.zeros((5, 2, 4), np.uint8)}, "low bits must"),
        (6, {"constants": ["values", "scales"]}, "must be constants"),
        (8, {"values": np.zeros((5, 64), np.int8)}, "int8 values must"),
        (8, {"scales": floats(4)}, "scales of int8"),
        (8, {"zero_points": np.zeros((5, 1), np.uint8)}, "neither"),
    ],
)
def test_a_product_refuses_what_does_not_fit(product, bits, change, message):
    case, _ = product_case(np.random.default_rng(0), bits, 64, 5, 2)
    with pytest.raises(ForedraftError, match=f"foredraft.Product: .*{message}"):
        product(case | change)


def empty_cache(random, heads=4, kv_heads=2, size=16, pairs=8, capacity=192):
    angles = random.uniform(0, 6, (capacity, pairs)).astype(np.float32)
    cache = np.zeros((1, kv_heads, capacity, size), np.float16)
    tables = {"cosines": np.cos(angles), "sines": np.sin(angles)} if pairs else {}
    return {"heads": heads, "keys": cache, "values": cache, **tables}


def pass_of(case, start, x, parents=None, window=1000):
    """`x` is [rows, heads and twice the kv heads, head size]."""
    parents = parents or range(-1, len(x) - 1)
    paths = [path_to(row, parents) for row in range(len(x))]
    mask = np.full((1, 1, len(x), case["keys"].shape[2]), HIDDEN, np.float32)
    for row, path in enumerate(paths):
        mask[0, 0, row, [*range(start), *(start + node for node in path)][-window:]] = 0
    positions = np.array([[start + len(path) - 1 for path in paths]])
    last_slot = np.array([start + len(x) - 1], np.int32)
    return case | {"x": x.reshape(1, len(x), -1), "mask": mask, "positions": positions, "last_slot": last_slot}


def expected_attention(case, x, window):
    heads, kv_heads = case["heads"], case["keys"].shape[1]
    rotated = x.copy()
    if "cosines" in case:
        cosines, sines = (case[name][: len(x), None] for name in ("cosines", "sines"))
        first, second, rest = np.split(x, [cosines.shape[2], 2 * cosines.shape[2]], axis=2)
        rotated = np.concatenate([first * cosines - second * sines, second * cosines + first * sines, rest], axis=2)
    keys, values = (
        np.repeat(part.astype(np.float16).astype(float), heads // kv_heads, axis=1)
        for part in (rotated[:, heads:-kv_heads], x[:, -kv_heads:])
    )
    behind = np.subtract.outer(range(len(x)), range(len(x)))
    scores = np.where(
        (behind >= 0) & (behind < window), 0.3 * np.einsum("qhc,khc->hqk", rotated[:, :heads], keys), -1e9
    )
    return np.einsum("hqk,khc->qhc", softmax(scores, axis=2), values).reshape(len(x), -1)


@pytest.mark.parametrize("seed", range(12))
def test_every_variants_attention_is_numpys_and_a_token_has_the_same_bits_in_any_slot(attention, monkeypatch, seed):
    random = np.random.default_rng(seed)
    kv_heads, size = int(random.integers(1, 4)), int(random.choice([16, 48, 64, 80, 256]))
    heads, window = kv_heads * int(random.integers(1, 6)), int(random.choice([1, 5, 70, 1000]))
    case = empty_cache(random, heads, kv_heads, size, pairs=(0, size // 4, size // 2)[seed % 3])
    start, nodes = int(random.integers(1, 170)), int(random.integers(2, 20))
    x = random.normal(size=(start + nodes, heads + 2 * kv_heads, size)).astype(np.float32)
    parents = [int(random.integers(-1, node)) for node in range(nodes)]
    branch = path_to(nodes - 1, parents)
    text = np.concatenate([x[:start], x[start:][branch]])

    monkeypatch.setenv(library.VARIABLE, "scalar")
    whole = attention(pass_of(case, 0, text, window=window))[0][0]
    np.testing.assert_allclose(whole, expected_attention(case, text, window), atol=2e-5)
    for variant in library.variants():
        monkeypatch.setenv(library.VARIABLE, variant)
        prompt, keys, values = attention(pass_of(case, 0, x[:start], window=window))
        tree = pass_of(case | {"keys": keys, "values": values}, start, x[start:], parents, window)
        y, keys, values = attention(tree)
        assert np.array_equal(np.concatenate([prompt[0], y[0, branch]]), whole)

    # A layer that shares this cache has queries alone.
    sharing = {"x": tree["x"][..., : heads * size], "keys": keys, "values": values, "outputs": ["y"]}
    assert np.array_equal(attention(tree | sharing)[0], y)


def halves(*shape):
    return np.zeros(shape, np.float16)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"heads": 0}, "must be positive"),
        ({"heads": 3}, "multiple of the kv heads"),
        ({"keys": halves(2, 2, 192, 16)}, "keys must be"),
        ({"keys": halves(1, 0, 192, 16)}, "keys must be"),
        ({"values": halves(1, 2, 128, 16)}, "the keys' shape"),
        (dict.fromkeys(["keys", "values"], halves(1, 2, 192, 24)), "multiple of 16"),
        (dict.fromkeys(["keys", "values"], halves(1, 2, 64, 1040)), "up to 1024"),
        (dict.fromkeys(["keys", "values"], halves(1, 2, 100, 16)), "the capacity must"),
        ({"x": floats(1, 3, 96)}, "x must hold"),
        ({"x": floats(1, 0, 128)}, "x must be"),
        ({"mask": floats(1, 1, 2, 192)}, "the mask must"),
        ({"mask": floats(1, 1, 3, 100)}, "the mask must"),
        ({"mask": floats(1, 1, 3, 64)}, "must lie within"),
        ({"mask": floats(1, 1, 3, 256), "last_slot": np.array([192], np.int32)}, "must lie within"),
        ({"last_slot": np.array([1], np.int32)}, "must lie within"),
        ({"last_slot": np.array([], np.int32)}, "one last slot"),
        ({"cosines": floats(192, 9)}, "cosines must be"),
        ({"sines": None}, "sines must have"),
        ({"positions": None}, "positions must be"),
        ({"positions": np.array([[0, 1, 192]])}, "has no cosines"),
        ({"positions": np.array([[0, -1, 2]])}, "has no cosines"),
        ({"outputs": ["y"]}, "both presents"),
    ],
)
def test_attention_refuses_what_does_not_fit(attention, change, message):
    case = pass_of(empty_cache(np.random.default_rng(0)), 70, floats(3, 8, 16))
    with pytest.raises(ForedraftError, match=f"foredraft.Attention: .*{message}"):
        attention(case | change)


def test_the_variants_on_offer_are_those_that_linux_says_the_processor_has():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    needs = {"avx512_vnni": "avx512_vnni", "avx_vnni": "avx_vnni", "avx512": "avx512bw", "avx2": "avx2"}
    assert library.variants() == [
        *(n for n, flag in (needs | {"arm_i8mm": "i8mm", "arm_dot": "asimddp"}).items() if flag in flags),
        "scalar",
    ]


@pytest.mark.slow
def test_every_variant_has_the_scalar_ones_bits_under_the_sanitizers(tmp_path):
    checked = ["-O0", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", f"-I{compiler.FOLDER}"]
    compiler.build(tmp_path / "compare", ["cc"], [COMPARER], checked)
    environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}  # which needs ptrace
    assert (
        subprocess.check_output([tmp_path / "compare"], text=True, env=environment).split() == library.variants()[:-1]
    )


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="on Arm, the other tests run it")
def test_arms_variants_have_the_scalar_ones_bits_under_emulation_and_are_offered_only_where_they_run(tmp_path):
    if not (shutil.which("aarch64-linux-gnu-gcc") and shutil.which("qemu-aarch64")):
        pytest.skip("needs Debian's qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross")
    strict = ["-static", "-Wall", "-Wextra", "-Werror", f"-I{compiler.FOLDER}"]
    compiler.build(tmp_path / "compare", ["aarch64-linux-gnu-gcc"], [COMPARER], strict, machine="aarch64")
    for processor, offered in {"max": ["arm_i8mm", "arm_dot"], "cortex-a76": ["arm_dot"], "cortex-a53": []}.items():
        assert (
            subprocess.check_output(["qemu-aarch64", "-cpu", processor, tmp_path / "compare"], text=True).split()
            == offered
        )
