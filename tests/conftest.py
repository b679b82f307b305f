import dataclasses
import functools
import gc
import math
import os
import re
import shutil
from collections import Counter
from contextlib import nullcontext
from types import SimpleNamespace

import onnx
import pytest
import torch
from filelock import FileLock
from onnx import helper, numpy_helper

from families import NEAR_COPIES, tiny_family
from foredraft import Generator
from foredraft.engines.gpu import trial_results
from foredraft.engines.ort.providers import calling, open_session
from foredraft.engines.paged import choice
from foredraft.engines.paged import trial as kernels_trial
from foredraft.engines.registry import BACKENDS
from foredraft.engines.trt import build, forms, hints
from foredraft.engines.trt.build import build_engines
from foredraft.engines.trt.library import RTX
from foredraft.exporter import native
from foredraft.exporter.checkpoint import hub
from foredraft.runtime.speculation.proposer import Proposer
from heads import VARIANTS, deep_model
from support import (
    END_OF_TURN,
    EOS,
    MARKED_TEMPLATE,
    ScriptedBackend,
    byte_tokenizer,
    edit_json,
    make_bundle,
    save_checkpoint,
    skip_without_gpu,
    tiny_model,
)

if os.environ.get("PYTEST_XDIST_WORKER"):
    torch.set_num_threads(1)  # or its idle threads spin against the other workers


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Marks as `slow` all that `make test` leaves out, and as `exhaustive` the combinations that CI does."""
    matches = Counter()
    for item in items:
        is_slow = any(item.get_closest_marker(name) for name in ("slow", "real", "install"))
        if matrix := item.get_closest_marker("matrix"):
            matched = {name: bool(re.search(pattern, item.callspec.id)) for name, pattern in matrix.kwargs.items()}
            is_slow = is_slow or not matched.get("quick")
            if not matched.get("quick") and not matched.get("ci", True):
                item.add_marker("exhaustive")
            for name, is_match in matched.items():
                matches[f"`{name}` of {item.nodeid.partition('[')[0]}"] += is_match
        if is_slow and hasattr(item, "callspec") and item.callspec.params.get("family") in NEAR_COPIES:
            item.add_marker("exhaustive")
        if is_slow or item.get_closest_marker("exhaustive"):
            item.add_marker("slow")
    unmatched = [pattern for pattern, count in matches.items() if not count]
    if unmatched and not any("[" in argument for argument in config.args):  # unless single cases were asked for
        raise pytest.UsageError(f"No case matches {', '.join(unmatched)}")


def pytest_collection_finish():
    gc.freeze()  # or every full collection would visit all of torch and transformers


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """So that CI can't pass because TensorRT-RTX or the software Vulkan failed to install."""
    report = yield
    if report.skipped and os.environ.get("FOREDRAFT_SKIPS_FAIL") and not item.get_closest_marker("gpu"):
        report.outcome, report.longrepr = "failed", f"FOREDRAFT_SKIPS_FAIL is set. {report.longrepr[2]}"
    return report


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FOREDRAFT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(trial_results, "_unsaved", {})


@pytest.fixture(autouse=True)
def draft_faults_are_errors(request, monkeypatch):
    """The product answers without a drafter that fails, which would hide the failure from most tests."""

    def raising(self, request, error):
        raise error

    if not request.node.get_closest_marker("draft_faults"):
        monkeypatch.setattr(Proposer, "give_up", raising)


@pytest.fixture
def unchecked_export(monkeypatch):
    """For a test that needs a bundle which export would repair."""
    monkeypatch.setattr(native, "checked_target", lambda folder, graph, *others: graph)
    monkeypatch.setattr(native, "_LARGEST_FLOAT16", math.inf)


@pytest.fixture
def checkpoint_on_the_hub(checkpoints, monkeypatch):
    """Every Hub id stands for a tiny checkpoint."""
    monkeypatch.setattr(hub, "fetch_small_files", lambda *arguments: checkpoints[0])
    monkeypatch.setattr(hub, "fetch_optional", lambda *arguments: None)


@pytest.fixture(scope="session", autouse=True)
def no_waiting_for_the_disk():
    """No test cuts the power. Those in which `fsync` fails put their own in its place."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", os.fstat)
        yield


@pytest.fixture(scope="session")
def model():
    return tiny_model()


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory, model):
    """A target, and a draft that agrees with it about half the time."""
    folder = tmp_path_factory.mktemp("checkpoints")
    return save_checkpoint(folder / "target", model), save_checkpoint(folder / "draft", tiny_model(noise=0.015))


@pytest.fixture(scope="session")
def exported_once(tmp_path_factory):
    """Gives the bundle of a name, which all workers share. The first to ask has `export(folder)` write it."""
    root = tmp_path_factory.getbasetemp()
    root = (root.parent if os.environ.get("PYTEST_XDIST_WORKER") else root) / "shared"

    def bundle(name, export):
        folder = root / name
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):
            return folder if folder.exists() else export(folder)

    return bundle


@pytest.fixture(scope="session")
def bundles(gpu_bundles):
    return {name: gpu_bundles("cpu", name) for name in BACKENDS["cpu"].precisions}


@pytest.fixture
def standard_operators(monkeypatch):
    """As where the kernels are missing."""
    monkeypatch.setenv("FOREDRAFT_KERNELS", "off")


@pytest.fixture(scope="session")
def gpu_bundles(exported_once, checkpoints):
    """Exports on first use. Tests that add engines take a copy."""

    def bundle(backend, precision):
        return exported_once(
            f"{backend}/{precision}", lambda folder: make_bundle(folder, *checkpoints, precision, backend=backend)
        )

    return bundle


@pytest.fixture(scope="session")
def family_bundles(exported_once):
    """Exports on first use."""

    def bundle(family, backend="cpu", precision="fp32", ties=True):
        def export(folder):
            checkpoint = save_checkpoint(folder.with_name("checkpoint"), tiny_family(family, ties))
            return make_bundle(folder, checkpoint, None, precision, backend=backend)

        return exported_once(f"{family}-{backend}-{precision}-{ties}/bundle", export)

    return bundle


@pytest.fixture(scope="session")
def vision_bundles(exported_once):
    """Of a multimodal family in `vision.VISION`. Exports on first use."""
    pytest.importorskip("PIL")  # which a machine that only makes the GPU report may lack
    from vision import save_multimodal

    def bundle(name, backend="cpu", precision="fp32", ties=True):
        def export(folder):
            checkpoint = save_multimodal(folder.with_name("checkpoint"), name, ties)
            return make_bundle(folder, checkpoint, None, precision, backend=backend)

        return exported_once(f"vision-{name}-{backend}-{precision}-{ties}/bundle", export)

    return bundle


@pytest.fixture(scope="session")
def head_bundles(tmp_path_factory):
    """A bundle with a random head of some variant, and that head's reference. Exports on first use."""
    folder = tmp_path_factory.mktemp("heads")
    target = save_checkpoint(folder / "target", deep_model())

    @functools.cache
    def reference(variant):
        return VARIANTS[variant](folder / variant, deep_model())

    @functools.cache
    def bundle(variant, backend, precision):
        place, expected = folder / f"{variant} {backend} {precision}", reference(variant)
        return make_bundle(place, target, folder / variant, precision, backend=backend), expected

    return lambda variant, backend="cpu", precision="fp32": bundle(variant, backend, precision)


@pytest.fixture
def rtx():
    """The real TensorRT-RTX."""
    return pytest.importorskip("tensorrt_rtx", reason='needs `pip install ".[tensorrt-rtx]"`')


@pytest.fixture
def stand_in(rtx, monkeypatch):
    """Puts stand-ins in the place of the CUDA driver and TensorRT: RTX, or the version given as `classic`.

    Unless `every_form` is set, RTX builds only the in-place form, for any GPU. So a test has one engine to compile,
    and the read-only form is left to classic TensorRT's.
    """
    from stand_in_driver import StandInDriver
    from stand_in_tensorrt import Quirks, StandInTensorRt
    from stand_in_trials import try_in_a_twin

    # The stand-in runs no kernels, so it can take the in-place graph where a real GPU would copy its cache. In
    # float32, which shows the smallest error, attention is not fused, and the builder refuses a hint for that.
    expose = hints.expose_queries

    def expose_if_fused(network, layers, geometry):
        return expose(network, layers, geometry) if geometry.cache_type != "float32" else 0

    def one_form(graph, target):
        is_fused = target.library == RTX and not graph.head and forms.IN_PLACE in forms.graphs_by_form(graph)
        return [forms.Planned(forms.IN_PLACE if is_fused else forms.general_form(graph), target)]

    monkeypatch.setattr(hints, "expose_queries", expose_if_fused)
    monkeypatch.setattr(forms, "_UNFUSED_TYPES", ())

    def install(classic=None, version=None, every_form=False, quirks=None, **gpu):
        monkeypatch.setattr(build, "plan_engines", forms.plan_engines if every_form else one_form)
        world = StandInTensorRt(
            monkeypatch, StandInDriver(monkeypatch, **gpu), classic, version, Quirks(**quirks or {})
        )
        try_in_a_twin(monkeypatch, world)
        return world

    return install


@pytest.fixture
def stand_in_kernels(monkeypatch):
    """Puts stand-ins in the place of the CUDA driver and onnxruntime's CUDA provider. Our kernels run on the CPU."""
    pytest.importorskip("cuda.bindings")
    from stand_in_cuda_provider import StandInCudaProvider

    return StandInCudaProvider(monkeypatch)


@pytest.fixture(params=["stand-in", pytest.param("real", marks=pytest.mark.gpu)])
def cuda_kernels(request, tmp_path_factory, monkeypatch, caplog):
    """`cuda` on Foredraft's kernels, on the stand-ins and on a real GPU. Falling back to other operators fails."""
    if request.param == "real":
        skip_without_gpu("cuda")
        monkeypatch.setenv("FOREDRAFT_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))
        # In this process, where a child would start onnxruntime again for each tiny bundle.
        monkeypatch.setattr(kernels_trial, "try_in_child", lambda folder: None)
        # As when `make_bundle` exported it: the top tokens of random weights tie, so KL decides.
        monkeypatch.setattr("foredraft.engines.bundle.reference._FEWEST_COUNTED", math.inf)
    else:
        request.getfixturevalue("stand_in_kernels")
    yield request.param
    assert [each.getMessage() for each in caplog.get_records("call") if each.name == "foredraft"] == []


@pytest.fixture
def stand_in_cuda(stand_in_kernels, monkeypatch):
    """As `stand_in_kernels`, with `cuda` bundles on the standard operators."""
    monkeypatch.setattr(choice, "library", SimpleNamespace(is_turned_off=lambda: True, TURNED_OFF="They are off."))
    return stand_in_kernels


@pytest.fixture(scope="session")
def built_bundles(tmp_path_factory, gpu_bundles):
    """Copies with engines for whichever TensorRT and GPU are in place. `library` tells them apart."""

    @functools.cache
    def copy(backend, precision, library):
        return shutil.copytree(gpu_bundles(backend, precision), tmp_path_factory.mktemp("built") / precision)

    def bundle(backend="tensorrt", precision="fp32", library="stand-in"):
        build_engines(copy(backend, precision, library))
        return copy(backend, precision, library)

    return bundle


@pytest.fixture
def software_webgpu():
    pytest.importorskip("onnxruntime_ep_webgpu", reason='needs `pip install ".[webgpu]"`')
    if not os.environ.get("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"):
        pytest.skip("needs a software Vulkan: run `source .ci/software-vulkan` first")


@pytest.fixture
def generator(bundles):
    with Generator(bundles["fp32"], threads=1) as opened:
        yield opened


@pytest.fixture(scope="module")
def shared_generator(bundles):
    with Generator(bundles["int6"], threads=1) as opened:
        yield opened


@pytest.fixture(scope="module")
def shared_client(shared_generator):
    """OpenAI's, on a server for that generator."""
    from servers import client_of

    with client_of(shared_generator) as client:
        yield client


@pytest.fixture
def checkpoint(tmp_path, checkpoints):
    """A copy of the target that a test may alter."""
    return shutil.copytree(checkpoints[0], tmp_path / "checkpoint")


@pytest.fixture
def bundle(tmp_path, bundles):
    """A copy that a test may alter."""
    return shutil.copytree(bundles["fp32"], tmp_path / "bundle")


@pytest.fixture(scope="session")
def bundle_with_end_tokens(tmp_path_factory, checkpoints):
    folder = tmp_path_factory.mktemp("ending")
    target = shutil.copytree(checkpoints[0], folder / "target")
    edit_json(target / "config.json", eos_token_id=[EOS, END_OF_TURN])
    return make_bundle(folder / "bundle", target, checkpoints[1])


@pytest.fixture(scope="session")
def chat_bundles(tmp_path_factory, model):
    """A bundle with some template and further special tokens, and its tokenizer. Exports on first use."""

    @functools.cache
    def bundle(template, special):
        folder, tokenizer = tmp_path_factory.mktemp("chat"), byte_tokenizer()
        tokenizer.add_special_tokens(list(special))
        save_checkpoint(folder / "checkpoint", model, tokenizer)
        edit_json(folder / "checkpoint" / "config.json", eos_token_id=EOS)
        edit_json(folder / "checkpoint" / "tokenizer_config.json", chat_template=template)
        return make_bundle(folder / "bundle", folder / "checkpoint"), tokenizer

    return bundle


@pytest.fixture
def speaking(scripted, chat_bundles):
    """Opens a generator whose model gives `answer`, or `answer(prompt)`, and then ends. Prompts end at a `§`."""

    def open_generator(answer, template=MARKED_TEMPLATE, special=(), context=2000):
        bundle, tokenizer = chat_bundles(template, special)
        start = tokenizer.encode("§", add_special_tokens=False).ids[-1]

        @functools.cache
        def reply(prompt):
            text = answer if isinstance(answer, str) else answer(tokenizer.decode(prompt, skip_special_tokens=False))
            return [*tokenizer.encode(text, add_special_tokens=False).ids, EOS]

        def script(tokens):
            if start not in tokens:
                return EOS
            end = tokens.index(start) + 1  # the first, since a draft may guess another
            ids = reply(tuple(tokens[:end]))
            return ids[min(len(tokens) - end, len(ids) - 1)]

        return scripted(script, False, context, bundle)

    return open_generator


@pytest.fixture
def scripted(bundle_with_end_tokens, monkeypatch):
    """Opens a generator whose models are functions of their tokens. The draft is perfect by default, or False."""

    def open_generator(target, draft=None, context=384, bundle=bundle_with_end_tokens):
        def open_backend(bundle, threads, sequences):
            scripts = {"target": target} | ({} if draft is False else {"draft": draft or target})
            return nullcontext({role: ScriptedBackend(script, context) for role, script in scripts.items()})

        monkeypatch.setitem(BACKENDS, "cpu", dataclasses.replace(BACKENDS["cpu"], open=open_backend))
        return Generator(bundle)

    return open_generator


@pytest.fixture
def run_node(tmp_path):
    """Runs one of the CPU's operators by itself."""

    def run(kind, order, outputs, tensors, constants=(), **attributes):
        given = {name: array for name, array in tensors.items() if array is not None}
        fed = {name: array for name, array in given.items() if name not in constants}
        node = helper.make_node(
            kind, [name if name in given else "" for name in order], outputs, domain="foredraft", **attributes
        )
        graph = helper.make_graph(
            [node],
            kind,
            [helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(a.dtype), None) for n, a in fed.items()],
            [helper.make_empty_tensor_value_info(name) for name in outputs],
            [numpy_helper.from_array(array, name) for name, array in given.items() if name in constants],
        )
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("foredraft", 1)]
        onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), tmp_path / "node.onnx")
        with calling("run", kind):
            return open_session(tmp_path / "node.onnx", "cpu", 2, on_kernels=True).run(None, fed)

    return run
