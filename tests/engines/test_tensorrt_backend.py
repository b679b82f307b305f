"""How the TensorRT backend uses the driver and TensorRT, against stand-ins. test_backends.py checks its results."""

import gc
import itertools
import json
import math
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner

from foredraft import ForedraftError, Generator, cli
from foredraft.engines.backend import Execution, ForwardInput, work_off
from foredraft.engines.bundle import memory_plan
from foredraft.engines.bundle.geometry import TOP_K
from foredraft.engines.trt.build import build_engines
from foredraft.runtime.diagnostics.bundle_report import inspect_bundle
from heads import check_head
from support import (
    CHECKOUT,
    VOCABULARY,
    SimulatedClock,
    backends_of,
    check_tree_passes,
    interrupted,
    make_bundle,
    pipeline,
    reference_logits,
    reference_tokens,
    run_pass,
    sequence_of,
    target_of,
    together,
)

PROMPT = list(range(3, 43))
BUCKETS = ("lone_buckets", "shared_buckets")
FLAVOURS = [("tensorrt", None), ("tensorrt-legacy", "10.3.0")]


def test_a_warm_greedy_step_is_graph_launches_and_copies_back_only_the_summaries(stand_in, built_bundles):
    world = stand_in()
    driver = world.driver
    with Generator(built_bundles()) as generator:
        clock = SimulatedClock(generator, lambda rows: 1, lambda rows: 1)  # which so counts the passes
        generator.generate(PROMPT, max_tokens=30, draft_tokens=3)
        chunks = generator.stream(PROMPT, max_tokens=30, draft_tokens=3)
        next(chunks)
        driver.calls.clear(), driver.copies.clear(), world.calls.clear()
        clock.now = clock.trees = 0
        stats = list(chunks)[-1].stats
        passes, moves = int(clock.now), driver.calls["cuLaunchKernelEx"]
        assert passes < stats.target_steps + stats.drafted and 0 < moves <= clock.trees
        assert driver.calls == {
            "cuGraphLaunch": passes,
            "cuStreamSynchronize": passes,
            "cuLaunchKernelEx": moves,
            "cuCtxPushCurrent": passes + moves,
            "cuCtxPopCurrent": passes + moves,
        }
        assert not world.calls
        assert [direction for direction, _ in driver.copies if direction != "kernel"] == ["up", "down"] * passes
        assert max(size for direction, size in driver.copies if direction == "down") == 4 * (8 + 4) * TOP_K + 2 * 256


@pytest.mark.matrix(quick="None")
@pytest.mark.parametrize(("backend", "classic"), FLAVOURS)
def test_accepted_rows_move_in_one_launch(stand_in, built_bundles, backend, classic):
    driver = stand_in(classic).driver
    with Generator(built_bundles(backend)) as generator:
        target = target_of(generator)
        run_pass(target, 0, [5, 6, 7, 8, 9], [-1, 0, 0, 2, 3], 5)
        driver.copies.clear()
        target.commit(0, 0, [0, 2, 3, 4])
        driver.cuStreamSynchronize(driver.stream)
        assert driver.copies == [("kernel", 3 * target._geometry.slot_bytes)]


def test_without_the_kernel_rows_move_one_by_one_and_it_is_said(stand_in, built_bundles, model, caplog):
    from stand_in_driver import RESULT

    driver = stand_in().driver
    driver.faults["cuModuleLoadData", 1] = RESULT.CUDA_ERROR_JIT_COMPILER_NOT_FOUND
    with Generator(built_bundles()) as generator:
        assert check_tree_passes(target_of(generator), model, np.random.default_rng(5), 9, 3, tie=1e-3) < 1e-3
    assert driver.calls["cuMemcpy3DAsync"] and not driver.calls["cuLaunchKernelEx"]
    assert re.search("one by one.*JIT_COMPILER_NOT_FOUND", caplog.text)


@pytest.mark.parametrize(("backend", "classic"), FLAVOURS)
def test_a_batch_is_one_launch_with_no_row_for_an_idle_sequence(stand_in, built_bundles, backend, classic):
    world = stand_in(classic)
    driver = world.driver
    with Generator(built_bundles(backend), max_batch=6) as generator:
        target = target_of(generator)
        for start in range(3):
            driver.calls.clear()
            target.forward({sequence: ForwardInput.chain(start, [5]) for sequence in (1, 3, 5)})
        assert driver.calls["cuGraphLaunch"] == driver.calls["cuStreamSynchronize"] == 1
        assert driver.calls["cuMemcpy3DAsync"] == (3 if classic else 0)  # each one's new rows, and no change of lanes
        assert world.shapes_run[-1] == (3, 1)


@pytest.mark.slow
@pytest.mark.parametrize("head", [None, "eagle3"])
def test_the_read_only_variant_runs_as_its_engine_says(stand_in, gpu_bundles, head_bundles, model, tmp_path, head):
    stand_in("11.4.0")
    source, reference = head_bundles(head, "tensorrt") if head else (gpu_bundles("tensorrt", "fp32"), None)
    bundle = shutil.copytree(source, tmp_path / "bundle")
    build_engines(bundle)
    with Generator(bundle) as generator:
        target = target_of(generator)
        assert (
            target._geometry.read_only_cache and not pipeline(generator).bundle.manifest.target.geometry.read_only_cache
        )
        if head:
            assert check_head(generator, reference, pause=200) < 1e-3
        else:
            assert check_tree_passes(target, model, np.random.default_rng(0), 9, 4, tie=1e-3, prompt=185) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "classic"), FLAVOURS)
def test_a_head_follows_its_sequence_from_lane_to_lane(stand_in, head_bundles, tmp_path, backend, classic):
    stand_in(classic)
    bundle = shutil.copytree(head_bundles("medusa", backend)[0], tmp_path / "bundle")
    build_engines(bundle)
    with Generator(bundle, max_batch=3) as generator:
        target, head = backends_of(generator)
        target.forward({sequence: ForwardInput.chain(0, [5 + sequence, 9]) for sequence in range(3)})
        before = [head.forward({sequence: ForwardInput.chain(1, [0])})[sequence].logits(0) for sequence in range(3)]
        target.forward({sequence: ForwardInput.chain(2, [9]) for sequence in (1, 2)})
        after = [head.forward({sequence: ForwardInput.chain(1, [0])})[sequence].logits(0) for sequence in range(3)]
    assert target.cache.lanes == [2, 1, 0] and not np.allclose(before[0], before[2], atol=0.01)
    np.testing.assert_array_equal(after, before)


def test_no_more_sequences_than_fit_and_it_is_said(stand_in, built_bundles, caplog):
    stand_in()
    report = inspect_bundle(built_bundles())
    each = sum(model.memory.cache + model.memory.buffers for model in report.models.values())
    for room, expected in ((2.5, 3), (100, 8)):
        stand_in(memory=int(report.memory_total + room * each))
        with Generator(built_bundles(), max_batch=64) as generator:
            assert sequence_of(generator).target.limits.sequences == expected
        assert f"{expected} of 64 requests will run together" in caplog.text


@pytest.mark.matrix(quick="-0$")
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("backend", "classic"), FLAVOURS)
def test_sequences_keep_their_tokens_as_lanes_and_spans_change(stand_in, built_bundles, model, backend, classic, seed):
    stand_in(classic)
    random, spans, orders = np.random.default_rng(seed), set(), set()
    with Generator(built_bundles(backend), max_batch=4) as generator:
        target, held = target_of(generator), [[], [], [], []]
        for _ in range(14):
            source, place = random.choice(4, 2, replace=False).tolist()
            if held[source] and random.random() < 0.3:
                held[place] = held[source][: random.integers(1, len(held[source]) + 1)]
                target.copy(source, place, len(held[place]))
            passes = {}
            for sequence in random.choice(4, random.integers(1, 5), replace=False).tolist():
                rows = int(random.choice([1, 3, 9, 150], p=[0.3, 0.3, 0.2, 0.2]))
                if len(held[sequence]) + rows > 384 or random.random() < 0.2:
                    held[sequence] = held[sequence][:5]
                passes[sequence] = ForwardInput.chain(
                    len(held[sequence]), random.integers(VOCABULARY, size=rows).tolist()
                )
            for sequence, scores in target.forward(passes).items():
                start, tokens, *_ = passes[sequence]
                held[sequence] = held[sequence] + tokens
                np.testing.assert_allclose(scores.logits(0), reference_logits(model, held[sequence])[-1], atol=1e-3)
                target.commit(sequence, start, range(len(tokens)))
            spans.add(target.cache.span)
            orders.add(tuple(target.cache.lanes))
    assert len(orders) > 2 and (len(spans) > 1) == bool(classic)


def test_a_legacy_cache_grows_and_shrinks_and_ctrl_c_in_between_loses_nothing(stand_in, built_bundles, model):
    driver = stand_in("10.3.0").driver
    prompt = list(range(3, 263))
    expected = reference_tokens(model, prompt, 12)
    with Generator(built_bundles("tensorrt-legacy")) as generator:
        cache, during = target_of(generator).cache, 0
        for nth in range(1, 14):
            generator.generate([5], max_tokens=2)
            assert cache.span == 256
            generator.generate(prompt[:100], max_tokens=1)
            driver.faults["cuMemcpy3DAsync", driver.calls["cuMemcpy3DAsync"] + nth] = KeyboardInterrupt()
            with pytest.raises(KeyboardInterrupt):
                generator.generate(prompt, max_tokens=12, speculate="off")
            during += bool(cache.pending)
            result = generator.generate(prompt, max_tokens=12, speculate="off")
            assert result.token_ids == expected and result.stats.reused_tokens >= 100 and cache.span > 256
    assert during == 8


def test_passes_of_different_widths_at_the_edge_of_a_span_resize_the_cache_once(stand_in, built_bundles):
    stand_in("10.3.0")
    with Generator(built_bundles("tensorrt-legacy")) as generator:
        target, spans = target_of(generator), []
        for start in range(180, 270):
            for rows in (1, 16):
                run_pass(target, start, [5] * rows, [-1] * rows, rows)
                spans.append(target.cache.span)
    assert spans == sorted(spans) and spans[0] < spans[-1]


def test_steps_are_captured_at_load_and_only_a_new_prefill_is_not_timed(stand_in, built_bundles):
    driver = stand_in().driver
    with Generator(built_bundles()) as generator:
        target = target_of(generator)
        assert len(driver.executables) == 6
        for start, rows in [(0, 1), (1, 1), (2, 3), (5, 4), (9, 2), (11, 16), (191, 1), (300, 1), (380, 1), (0, 1)]:
            assert not run_pass(target, start, [5] * rows, range(-1, rows - 1), rows).cold
            assert target.last_pass() == Execution(captured=True, kernels=1)  # the stand-in's engine is one
        prefills = [run_pass(target, 0, [5] * rows, range(-1, rows - 1), 1).cold for rows in (100, 200, 90)]
        assert prefills == [True, True, False] and len(driver.executables) == 6
        assert generator.generate(PROMPT, max_tokens=6, speculate="off").stats.target_steps == 5
        work_off(target.backlog)  # which has the last pass's time
        assert pipeline(generator).dispatcher.verify_cost.curves[1].passes == 5


@pytest.mark.matrix(quick="10.3.0-1")
@pytest.mark.parametrize("compile_seconds", [0, 1, 100])
@pytest.mark.parametrize(("backend", "classic"), FLAVOURS)
def test_no_request_waits_for_a_shape_however_slowly_they_compile(
    stand_in, built_bundles, model, backend, classic, compile_seconds
):
    """Slow compiling leaves batches uncaptured, and bounds the load's time."""
    world = stand_in(classic, quirks={"compile_seconds": compile_seconds})
    prompts = [[3 + index] * length for index, length in enumerate([250, 3, 40, 9, 17, 5, 70, 2])]
    calls = [(prompt, {"max_tokens": 12 - index, "draft_tokens": index % 6}) for index, prompt in enumerate(prompts)]
    with Generator(built_bundles(backend), max_batch=8) as generator:
        lone, shared = (sum(len(getattr(each, kind)) for each in backends_of(generator)) for kind in BUCKETS)
        captured = len(world.driver.executables)
        assert captured - lone == (shared if not compile_seconds else 2 * math.ceil(15 / compile_seconds))
        contexts = world.calls["create_execution_context"]
        results = [*together(generator, calls), generator.generate(prompts[6], max_tokens=6, draft_tokens=7)]
        assert target_of(generator).last_pass().captured  # though that request is not the first sequence
        generator.logits(prompts[6])
        assert (world.calls["create_execution_context"], len(world.driver.executables)) == (contexts, captured)
    for prompt, result in zip([*prompts, prompts[6]], results, strict=True):
        assert result.token_ids == reference_tokens(model, prompt, len(result.token_ids))


def test_a_draft_changes_lanes_only_for_a_request_that_is_alone(stand_in, built_bundles):
    stand_in(quirks={"compile_seconds": 100})
    with Generator(built_bundles(), max_batch=3) as generator:
        draft = backends_of(generator)[1]
        for start, sequence in itertools.product(range(40), (1, 2)):
            expected = draft.forward({sequence: ForwardInput.chain(start, [5 + sequence + start])})[sequence].logits(0)
        assert draft.cache.lanes == [0, 1, 2] and not draft.last_pass().captured
        for _ in range(40):
            found = draft.forward({2: ForwardInput.chain(39, [46])})[2].logits(0)
        assert draft.cache.lanes[2] == 0 and draft.last_pass().captured
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(("backend", "classic"), FLAVOURS)
def test_an_engine_that_cannot_be_captured_still_runs_and_says_so(
    stand_in, built_bundles, model, caplog, backend, classic
):
    world = stand_in(classic)
    world.capturable = False
    with Generator(built_bundles(backend)) as generator:
        assert generator.generate(PROMPT, max_tokens=12, draft_tokens=3).token_ids == reference_tokens(
            model, PROMPT, 12
        )
        last = target_of(generator).last_pass()
    assert not last.captured and "could not capture" in last.fallback and last.fallback in caplog.text
    assert not world.driver.calls["cuGraphLaunch"] and not world.leaks


@pytest.mark.parametrize(("backend", "classic"), FLAVOURS)
def test_activations_are_shared_and_the_plan_is_what_is_allocated(stand_in, built_bundles, backend, classic):
    driver = stand_in(classic).driver
    bundle = built_bundles(backend, library=classic)
    report = inspect_bundle(bundle)
    plans = [model.memory for model in report.models.values()]
    with Generator(bundle) as generator:
        generator.generate(PROMPT, max_tokens=9, draft_tokens=3)
        target, draft = backends_of(generator)
        assert target._engine.activations == draft._engine.activations
        assert len(driver.device_blocks[target._engine.activations]) == max(plan.activations for plan in plans)
        assert len(driver.device_blocks[target.cache.address]) == plans[0].cache
        allocated = sum(map(len, driver.device_blocks.values()))  # the weights are TensorRT's to allocate
    assert allocated == pytest.approx(report.memory_total - sum(plan.weights for plan in plans), rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "classic"), FLAVOURS)
def test_every_failure_is_reported_and_frees_everything(stand_in, built_bundles, caplog, backend, classic):
    from stand_in_driver import RESULT

    def use(world):
        with Generator(bundle) as generator:
            generator.generate(PROMPT, max_tokens=3, draft_tokens=1, logprobs=0)
            target_of(generator).commit(0, 0, [1])
        return world

    stand_in(classic)
    bundle = built_bundles(backend)
    clean = use(stand_in(classic))
    assert len(clean.driver.calls) > 20 and not clean.leaks
    for name, count in clean.driver.calls.items():
        for nth in {1, count}:
            world = stand_in(classic)
            world.driver.faults[name, nth] = RESULT.CUDA_ERROR_UNKNOWN
            try:
                use(world)
                # Passes are then queued call by call, or rows moved copy by copy, to the same effect.
                spared = "cuModuleGetFunction" if name == "cuModuleLoadData" else "cuGraphInstantiate"
                fell_back = world.driver.calls[spared] < clean.driver.calls[spared]
                assert fell_back or ("Func" in name and "one by one" in caplog.text), name
                caplog.clear()
            except ForedraftError as error:
                assert "CUDA_ERROR_UNKNOWN" in str(error)
            if not re.search("Free|Unload|Unregister|Destroy|Release|cuCtx", name):
                assert not world.leaks, name

    no_status = {"set_device_memory", "set_execution_context_allocation_strategy"}
    optional = {"is_stream_capturable", "serialize", "deserialize"}
    for name in clean.calls.keys() - no_status - optional:
        world = stand_in(classic)
        world.faults.add((name, 1))
        with pytest.raises(ForedraftError, match=r"cannot .*\.engine.*foredraft build .* --force") as error:
            use(world)
        assert error.tb and not world.leaks, name  # though the traceback is still held


def test_ctrl_c_at_any_line_leaves_the_next_call_correct(stand_in, built_bundles, model):
    world = stand_in()
    bundle, expected = built_bundles(), reference_tokens(model, [5, 6, 7], 5)
    with Generator(bundle) as generator:
        for nth in itertools.count(1, 7):
            if not interrupted(
                lambda: generator.generate(PROMPT, max_tokens=4, draft_tokens=2),
                (
                    "engines/trt/backend.py",
                    "engines/trt/contexts.py",
                    "engines/inputs.py",
                    "engines/trt/kv_cache.py",
                ),
                nth,
            ):
                break
            assert generator.generate([5, 6, 7], max_tokens=5, draft_tokens=2).token_ids == expected
    assert nth > 300 and set(world.leaks) <= {"current"}  # a trace function can interrupt a `with` as it exits


@pytest.mark.parametrize(("name", "nth"), [("cuGraphLaunch", 2), ("cuMemcpyHtoDAsync", 1), ("cuMemcpyDtoHAsync", 1)])
def test_ctrl_c_with_work_queued(stand_in, built_bundles, model, name, nth):
    world = stand_in()
    with Generator(built_bundles()) as generator:
        world.driver.faults[name, world.driver.calls[name] + nth] = KeyboardInterrupt()
        with pytest.raises(KeyboardInterrupt):
            generator.generate(PROMPT, max_tokens=9, draft_tokens=3)
        assert generator.generate([5, 6], max_tokens=9, draft_tokens=3).token_ids == reference_tokens(model, [5, 6], 9)
    world.driver.faults.clear()
    assert not world.leaks


@pytest.mark.parametrize("call", [("cuMemcpyHtoDAsync", 2), ("cuMemcpyDtoHAsync", 2)], ids=str)
def test_ctrl_c_in_a_capture_frees_everything(stand_in, built_bundles, call):
    world = stand_in()
    world.driver.faults[call] = KeyboardInterrupt()
    with pytest.raises(KeyboardInterrupt):
        Generator(built_bundles())
    assert world.driver.calls["cuStreamBeginCapture"] == 1 and not world.leaks


def test_a_generator_that_is_dropped_frees_the_gpu(stand_in, built_bundles):
    world = stand_in()
    Generator(built_bundles()).generate(PROMPT, max_tokens=3)
    gc.collect()
    assert world.driver.calls["cuMemAlloc"] and not world.leaks


def test_rtx_keeps_its_kernels_outside_the_bundle_and_survives_losing_them(
    stand_in, built_bundles, tmp_path, monkeypatch
):
    world = stand_in()
    bundle = shutil.copytree(built_bundles(), tmp_path / "můj model [1] 漢")
    files = sorted(bundle.rglob("*"))
    for _ in range(2):
        Generator(bundle).close()
    assert world.kernels_loaded == [b"kernels"] * 2 and sorted(bundle.rglob("*")) == files
    for path in (tmp_path / "cache" / "kernels").iterdir():
        path.write_bytes(b"spoilt")
    Generator(bundle).close()
    shutil.rmtree(tmp_path / "cache")
    (tmp_path / "cache").touch()  # so that nothing can be written there
    with Generator(bundle) as generator:
        assert generator.generate(PROMPT, max_tokens=2).stats.new_tokens == 2

    def no_home():
        raise RuntimeError("Could not determine home directory.")

    monkeypatch.setattr("foredraft.engines.trt.engine.cache_folder", no_home)
    Generator(bundle).close()
    assert not world.leaks


def test_it_needs_neither_onnxruntime_nor_torch_and_may_be_left_open(rtx, gpu_bundles, tmp_path):
    """With a driver that does nothing and needs no onnxruntime itself."""
    bundle = shutil.copytree(gpu_bundles("tensorrt", "fp16"), tmp_path / "bundle")
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['onnxruntime', 'onnx', 'torch', 'ml_dtypes', 'filelock']))\n"
        "import foredraft, no_gpu; no_gpu.install(); no_gpu.add_engines(sys.argv[1])\n"
        "generator = foredraft.Generator(sys.argv[1]); print(generator.generate([5], max_tokens=9).stats.new_tokens)"
    )
    support = CHECKOUT / "tests" / "support"
    done = subprocess.run([sys.executable, "-c", script, bundle], cwd=support, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("9\n", "")


def test_a_checkpoint_is_exported_built_and_run_in_one_command(stand_in, checkpoints):
    world = stand_in()
    for _ in range(2):
        arguments = ["run", str(checkpoints[0]), "Hi", "--backend", "tensorrt", "--json", "--max-tokens", "3"]
        assert len(json.loads(CliRunner().invoke(cli.main, arguments).stdout)["token_ids"]) == 3
    assert world.calls["parse_from_file"] == len(world.trials) == 1


@pytest.mark.matrix(quick="version")
@pytest.mark.parametrize(
    ("machine", "wanted"),
    [
        ({"sm": 120}, r"tensorrt-rtx [\d.]+ for sm 120"),
        ({"version": "1.9.0.1"}, r"tensorrt-rtx 1\.9\.0\.1 for sm 86"),
        ({"classic": "11.4.0"}, r"tensorrt 11\.4\.0 for Stand-in GPU \(sm 86\)"),
    ],
    ids=str,
)
def test_an_engine_for_another_gpu_or_version_names_both_and_the_command(
    stand_in, built_bundles, rtx, tmp_path, machine, wanted
):
    stand_in()
    bundle = shutil.copytree(built_bundles(), tmp_path / "my bundle")
    world = stand_in(**machine)
    found = f"tensorrt-rtx {rtx.__version__} for sm 86"
    message = f"needs one built with {wanted}.*built with {found}.*`foredraft build '{bundle}'`"
    with pytest.raises(ForedraftError, match=message) as error:
        Generator(bundle)
    assert inspect_bundle(bundle).backends["tensorrt"].reason == str(error.value)
    assert not world.calls["deserialize_cuda_engine"]
    build_engines(bundle)
    Generator(bundle).close()
    assert len(inspect_bundle(bundle).engines) == 4


@pytest.mark.parametrize("fault", ["missing", "truncated", "damaged", "outside"])
def test_a_bad_engine_is_named_and_never_loaded(stand_in, built_bundles, tmp_path, fault):
    world = stand_in()
    bundle = shutil.copytree(built_bundles(), tmp_path / "bundle")
    engine = next(bundle.glob("engines/target.*.engine"))
    data = engine.rename(tmp_path / "outside").read_bytes()
    if fault == "outside":
        engine.symlink_to(tmp_path / "outside")
    elif fault != "missing":
        engine.write_bytes(data[:-1] if fault == "truncated" else data[::-1])
    with pytest.raises(ForedraftError, match=f"{engine.name}.* (is|leads) {fault}"):
        Generator(bundle)
    assert not world.calls["deserialize_cuda_engine"] and not world.leaks


@pytest.mark.slow
@pytest.mark.parametrize("integrated", [False, True])
def test_what_does_not_fit_is_refused_with_a_context_that_does(
    stand_in, built_bundles, checkpoints, tmp_path, monkeypatch, integrated
):
    stand_in()
    bundle = built_bundles()
    free = inspect_bundle(bundle).memory_total - 200_000
    world = stand_in(integrated=integrated, memory=1 << 32 if integrated else free)
    monkeypatch.setattr("foredraft.engines.cuda.free_host_memory", lambda: free if integrated else None)
    sizes = r"target: .* of weights, .* of cache, .* of activations; draft: .*"
    with pytest.raises(ForedraftError, match=f"{sizes} {memory_plan.format_bytes(free)} is free") as error:
        Generator(bundle)
    assert not world.calls["deserialize_cuda_engine"] and not world.driver.calls["cuMemAlloc"]
    context = int(re.search(r"--context (\d+)", str(error.value))[1])
    shorter = make_bundle(tmp_path / "shorter", *checkpoints, backend="tensorrt", context=context)
    build_engines(shorter)
    Generator(shorter).close()


@pytest.mark.parametrize("said", ["Error Code 2: OutOfMemory (Requested size was 9 bytes.)", "Serialization assertion"])
def test_an_error_of_tensorrt_blames_memory_only_if_tensorrt_does(stand_in, built_bundles, monkeypatch, said):
    world = stand_in()
    bundle = built_bundles()
    world.faults.add(("deserialize_cuda_engine", world.calls["deserialize_cuda_engine"] + 1))
    monkeypatch.setattr(world, "refuse", lambda message, result, refuse=world.refuse: refuse(said, result))
    with pytest.raises(ForedraftError, match=re.escape(said)) as error:
        Generator(bundle)
    remedy = str(error.value).partition(said)[2]
    assert ("Free some memory" in remedy) == ("OutOfMemory" in said) != ("--force" in remedy)


def test_memory_taken_after_the_check_is_an_error_with_a_remedy(stand_in, built_bundles):
    from stand_in_driver import RESULT

    world = stand_in()
    world.driver.faults["cuMemAlloc", 2] = RESULT.CUDA_ERROR_OUT_OF_MEMORY
    with pytest.raises(ForedraftError, match=r"out of memory \(cuMemAlloc of \d+ kB\).*smaller `--context`"):
        Generator(built_bundles())


@pytest.mark.slow
def test_classic_tensorrt_builds_for_its_gpu_with_a_timing_cache(stand_in, gpu_bundles, tmp_path):
    bundle = shutil.copytree(gpu_bundles("tensorrt-legacy", "fp16"), tmp_path / "bundle")
    world = stand_in("10.3.0", name="Orin", sm=87)
    record = build_engines(bundle)[0].record
    assert str(record.target) == "tensorrt 10.3.0 for Orin (sm 87)"
    assert world.timings_loaded == [b"", b"timed"]  # the draft's build starts from the target's
    next(bundle.glob("engines/*.timing")).write_bytes(b"spoilt")
    build_engines(bundle, [87], force=True)
    assert world.timings_loaded[2:] == [b"spoilt", b"", b"timed"]
    with pytest.raises(ForedraftError, match=r"only for the GPU in this machine, Orin \(sm 87\).*tensorrt-rtx"):
        build_engines(bundle, [86])
    stand_in("10.3.0", name="Another", sm=87)
    with pytest.raises(ForedraftError, match=r"for Another \(sm 87\).*for Orin \(sm 87\)"):
        Generator(bundle)


@pytest.mark.parametrize(
    ("backend", "classic", "message"),
    [
        ("tensorrt", "10.13.3", r"10\.15 or later, and this is tensorrt 10\.13\.3.*--backend tensorrt-legacy"),
        ("tensorrt-legacy", "8.6.2", r"needs tensorrt 10\.3 or later, and found 8\.6\.2"),
        ("tensorrt", "11.4.0", "no target engine for this machine.*foredraft build"),
    ],
)
def test_a_tensorrt_that_is_too_old_and_a_bundle_with_no_engines(stand_in, gpu_bundles, backend, classic, message):
    stand_in(classic)
    for action in (Generator, build_engines)[: 1 if "no target" in message else 2]:
        with pytest.raises(ForedraftError, match=message):
            action(gpu_bundles(backend, "fp16"))


def test_a_driver_with_no_gpu(stand_in, gpu_bundles):
    from stand_in_driver import RESULT

    world = stand_in("11.4.0")
    world.driver.faults = {("cuInit", nth): RESULT.CUDA_ERROR_NO_DEVICE for nth in (1, 2)}
    with pytest.raises(ForedraftError, match=r"no GPU.*CUDA_ERROR_NO_DEVICE.*nvidia-smi"):
        Generator(gpu_bundles("tensorrt", "fp16"))
    with pytest.raises(ForedraftError, match=r"builds on the GPU that will run the engine.*tensorrt-rtx"):
        build_engines(gpu_bundles("tensorrt", "fp16"))
