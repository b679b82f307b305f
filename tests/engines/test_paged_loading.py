"""Loading a `cuda` bundle: compiling the kernels, their trial, falling back from them, and the context and memory."""

import functools
import json
import shutil
from contextlib import closing

import kernel_spills
import numpy as np
import pytest

import stand_in_kernels as on_the_host
from foredraft import ForedraftError, Generator
from foredraft.engines import cuda
from foredraft.engines.bundle.paging import PAGE, PageLayout
from foredraft.engines.cuda_kernels import compiler, hosting, product
from foredraft.engines.cuda_kernels.launcher import Launcher
from foredraft.engines.gpu.trial_results import Trial
from foredraft.engines.kernels import library
from foredraft.engines.ort.gpu_backend import OrtGpuBackend
from foredraft.engines.paged import choice, trial
from foredraft.engines.paged.gpu_backend import GpuPagedBackend
from foredraft.engines.paged.gpu_pages import MOVE, GpuPages
from foredraft.exporter import export
from heads import medusa
from support import (
    BOUNDS,
    backends_of,
    invoke,
    make_bundle,
    pipeline,
    reference_logits,
    save_checkpoint,
    target_of,
    tiny_model,
)

PROMPT = list(range(3, 73))


@pytest.fixture
def int8(gpu_bundles):
    return gpu_bundles("cuda", "int8")


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    """One layer and few positions, so that a trial is quick on the CPU."""
    folder = tmp_path_factory.mktemp("short")
    checkpoint = save_checkpoint(folder / "in", tiny_model(num_hidden_layers=1, max_position_embeddings=140))
    return make_bundle(folder / "out", checkpoint, None, "int8", backend="cuda")


def kinds_of(generator):
    return [type(backend) for backend in backends_of(generator)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        ("gemma-4-26B-A4B", "int4", 87),
        ("Qwen2.5-7B", "awq", 89),
        ("SmolLM3-3B", "fp16", 120),
        ("granite-3.1-1b-a400m", "fp16", 120),
    ],
    ids=str,
)
def test_published_shapes_compile_with_no_spill(case):
    """benchmarks/kernel_spills.py has every combination."""
    count, faults = kernel_spills.faults([case])
    assert count > 25 and faults == []


def test_compiled_kernels_are_kept_and_a_damaged_one_is_compiled_again(tmp_path, monkeypatch):
    code = compiler.compile_all([MOVE, MOVE], 87)[MOVE]
    (path,) = (tmp_path / "cache" / "cuda-kernels").iterdir()
    assert code.startswith(b"\x7fELF") and compiler.compile_all([MOVE], 90)[MOVE] != code
    with monkeypatch.context() as patch:
        patch.setattr(compiler, "compile_kernel", lambda *arguments: pytest.fail("it was compiled again"))
        assert compiler.compile_all([MOVE], 87)[MOVE] == code
    path.write_bytes(path.read_bytes()[:-9] + bytes(range(9)))
    assert compiler.compile_all([MOVE], 87)[MOVE] == code
    monkeypatch.setenv("FOREDRAFT_CACHE", str(path))  # a file, so no folder can be made there
    assert compiler.compile_all([MOVE], 87)[MOVE] == code


def test_a_gpu_that_nvrtc_does_not_know_gets_the_remedy():
    with pytest.raises(ForedraftError, match=r"cannot compile move\.cu for sm 990.*Upgrade nvidia-cuda-nvrtc"):
        compiler.compile_all([MOVE], 990)


def test_a_trial_runs_once_and_leaves_nothing_on_the_gpu(stand_in_kernels, short, caplog, tmp_path):
    stand_in_kernels.runs_trials = True
    for _ in range(2):
        with Generator(short) as generator:
            assert kinds_of(generator) == [GpuPagedBackend]
    assert stand_in_kernels.trials == 1 and not stand_in_kernels.driver.leaks and not caplog.messages
    (result,) = (tmp_path / "cache" / "trials").glob("kernels-*.json")
    assert json.loads(result.read_text())["detail"].startswith("mean KL")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "right", "wrong", "finding"),
    [
        ("heads.h", "to.cosine - b", "to.cosine + b", "further from the checkpoint's"),
        (
            "product_tiled.cu",
            "+= sums[tile][part][i],",
            "+= sums[tile][part][i] * 1.001f,",
            "a prompt's pass gives other bits",
        ),
        ("attention.h", "ancestors[row][depth]);", "depth);", "rows gives other bits"),
        ("move.cu", "rest % 2 && kept != row", "false", "gives other bits"),
    ],
    ids=["RoPE", "prefill", "trees", "moves"],
)
def test_a_trial_finds_a_planted_fault_and_the_standard_operators_answer(
    stand_in_kernels, short, monkeypatch, caplog, file, right, wrong, finding
):
    source_of = compiler.source_of
    assert source_of(file).count(right) == 1
    monkeypatch.setattr(compiler, "source_of", lambda name: source_of.__wrapped__(name).replace(right, wrong))
    monkeypatch.setattr(on_the_host, "_library", functools.cache(on_the_host._library.__wrapped__))
    stand_in_kernels.runs_trials = True
    with Generator(short) as generator:
        assert kinds_of(generator) == [OrtGpuBackend] and generator.generate(PROMPT, max_tokens=2).token_ids
    assert "they gave wrong results" in caplog.text and finding in caplog.text


def lacking(error):
    def raising(*arguments):
        raise error

    return raising


@pytest.mark.parametrize(
    ("obstacle", "reason"),
    [
        ("an old GPU", "need a GPU of sm 80 or later, and Stand-in GPU has sm 75"),
        ("no NVRTC", "NVRTC is not installed"),
        ("no library", "was not compiled, which installing does"),
        ("a crash", "they crashed: it ended its process with SIGSEGV"),
        ("turned off", None),
    ],
)
def test_where_they_cannot_run_the_standard_operators_do_and_loading_says_so(
    stand_in_kernels, int8, monkeypatch, caplog, obstacle, reason
):
    if obstacle == "an old GPU":
        stand_in_kernels.driver.sm = 75
    elif obstacle == "no NVRTC":
        monkeypatch.setattr(compiler.import_nvrtc(), "nvrtcVersion", lacking(RuntimeError()))
    elif obstacle == "no library":
        monkeypatch.setattr(library, "loaded", lacking(OSError()))
    elif obstacle == "a crash":
        monkeypatch.setattr(trial, "try_in_child", lambda folder: Trial("crashed", "it ended its process with SIGSEGV"))
    else:
        monkeypatch.setenv("FOREDRAFT_KERNELS", "off")
    with Generator(int8) as generator:
        assert kinds_of(generator) == [OrtGpuBackend] * 2 and pipeline(generator).limits.sequences == 1
        assert len(generator.generate(PROMPT, max_tokens=3).token_ids) == 3
    assert [reason in each and "standard operators" in each for each in caplog.messages] == [True] * bool(reason)


def test_a_trial_that_could_not_run_is_repeated_and_damage_gets_its_own_error(
    stand_in_kernels, int8, tmp_path, monkeypatch
):
    bundle = shutil.copytree(int8, tmp_path / "bundle")
    with monkeypatch.context() as patch:
        patch.setattr(trial, "try_in_child", lambda folder: Trial("failed", "The GPU is out of memory"))
        with Generator(bundle) as generator:
            assert kinds_of(generator) == [OrtGpuBackend] * 2
        with (bundle / "target.weights").open("r+b") as file:
            file.write(b"damage")
        with pytest.raises(ForedraftError, match=r"target\.weights is damaged"):
            Generator(bundle)
    with Generator(int8) as generator:
        assert kinds_of(generator) == [GpuPagedBackend] * 2


def test_a_draft_in_fp32_runs_on_standard_operators_beside_a_target_on_the_kernels(
    stand_in_kernels, checkpoints, tmp_path
):
    bundle = make_bundle(tmp_path / "out", *checkpoints, "fp16", backend="cuda", draft_precision="fp32")
    with Generator(bundle, max_batch=1) as generator:
        assert kinds_of(generator) == [GpuPagedBackend, OrtGpuBackend]
        result = generator.generate(PROMPT[:5], max_tokens=8, speculate="model", draft_tokens=2)
        assert result.stats.accepted and result.token_ids == generator.generate(PROMPT[:5], max_tokens=8).token_ids


def test_a_head_that_they_cannot_run_keeps_its_target_off_them(checkpoints, tmp_path):
    medusa(tmp_path / "head", tiny_model())
    bundle = make_bundle(
        tmp_path / "out", checkpoints[0], tmp_path / "head", "fp16", backend="cuda", draft_precision="fp32"
    )
    assert "Why standard operators: They can't run its medusa head in fp32" in invoke("inspect", bundle).stdout


def test_an_error_or_ctrl_c_inside_a_node_reaches_the_caller_as_itself(stand_in_kernels, int8, monkeypatch):
    for error in (KeyboardInterrupt(), ForedraftError("no room")):
        with monkeypatch.context() as patch:
            patch.setattr(product.Product, "plan", lacking(error))
            with pytest.raises(type(error)) as caught:
                Generator(int8)
        assert caught.value is error and not hosting._current.program


@pytest.fixture(scope="module")
def long_bundle(tmp_path_factory):
    """Its standard graph has a context of 128, and its model one of 2^20."""
    folder = tmp_path_factory.mktemp("long")
    model = tiny_model(max_position_embeddings=1 << 20, num_hidden_layers=2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(export, "DEFAULT_CONTEXT", 128)
        return make_bundle(folder / "out", save_checkpoint(folder / "in", model), None, "fp16", backend="cuda"), model


def test_the_kernels_take_the_model_s_whole_context_and_memory_follows_what_is_used(cuda_kernels, long_bundle):
    bundle, model = long_bundle
    ids = (PROMPT * 3)[:200]
    with Generator(bundle) as generator:
        assert pipeline(generator).limits.context == 1 << 20 and pipeline(generator).limits.sequences == 8
        np.testing.assert_allclose(generator.logits(ids), reference_logits(model, ids), atol=BOUNDS["fp16"], rtol=0)
        assert target_of(generator).cache.whole.pages_in_use == 4
    report = json.loads(invoke("inspect", bundle, "--json").stdout)
    assert report["models"]["target"]["context"] == 1 << 20 and report["memory_context"] == 128


def test_a_default_context_is_cut_to_the_memory_and_one_that_is_asked_for_is_refused(stand_in_kernels, long_bundle):
    stand_in_kernels.driver.memory = 100_000_000  # a token takes 512 bytes
    with Generator(long_bundle[0]) as generator:
        assert 150_000 < pipeline(generator).limits.context < 180_000
    with Generator(long_bundle[0], cache_tokens=5000) as generator:
        assert pipeline(generator).limits.context == 5000
    with pytest.raises(ForedraftError, match=r"load or export again with `--context 1\d{5}`"):
        Generator(long_bundle[0], context=500_000)


def test_requests_with_a_common_prefix_share_its_pages(stand_in_kernels, int8):
    with Generator(int8) as generator:
        for ending in ([5] * 9, [6] * 9, [7] * 9):
            generator.generate([*PROMPT, *PROMPT, *ending], max_tokens=1, speculate="off")
        assert target_of(generator).cache.whole.pages_in_use == 2 + 3


@pytest.mark.parametrize("seed", range(3))
def test_pages_hold_what_each_sequence_wrote_through_any_sharing_and_trimming(stand_in_kernels, seed):
    random, driver = np.random.default_rng(seed), stand_in_kernels.driver
    held = [[] for _ in range(4)]
    with closing(cuda.Device()) as device, device:
        cache = GpuPages(Launcher(device), (len(held), 8), PageLayout(1, 32))

        def slot(seq_id, index):
            table = driver.view(cache.address, 8 * np.prod(cache.shape)).view(np.int64).reshape(cache.shape)
            return driver.view(int(table[seq_id, index // PAGE]) + 64 * (index % PAGE), 4).view(np.int32)

        for number in range(150):
            seq_id, other = random.permutation(len(held))[:2].tolist()
            action, kept = random.integers(4), int(random.integers(len(held[seq_id]) + 1))
            if action == 0:
                cache.restore(other, cache.save(seq_id, range(kept)))
                held[other] = held[seq_id][:kept]
            elif action == 1:
                cache.slide(seq_id, range(kept))
                del held[seq_id][kept:]
            else:
                held[seq_id][kept:] = [number] * min(int(random.integers(1, 150)), 448 - kept)
                cache.make_writable(seq_id, kept, len(held[seq_id]))
            cache.update_table()
            device.synchronize()
            for index in range(kept, len(held[seq_id])) if action > 1 else ():
                slot(seq_id, index)[0] = number
            for each, values in enumerate(held):
                assert [slot(each, index)[0] for index in range(0, len(values), 7)] == values[::7]
        for seq_id in range(len(held)):
            cache.restore(seq_id, None)
        assert len(set(cache._free)) == len(cache._free) <= 4 * 8 and not cache.pages_in_use


def test_inspect_judges_an_old_gpu_by_the_standard_operators(int8):
    needed = [
        json.loads(invoke("inspect", int8, "--json", "--sm", sm).stdout)["device"]["memory_needed"]
        for sm in (75, choice.OLDEST_SM)
    ]
    assert needed[0] > needed[1]
