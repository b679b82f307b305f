"""`foredraft verify` passes good bundles, and names the cause of each planted fault."""

import json
import os
import shutil
import subprocess
import sys
import threading
from collections import Counter

import numpy as np
import onnx
import pytest
from scipy.stats import chisquare

from families import SETTINGS
from foredraft.engines import inputs
from foredraft.engines.bundle import graph_io
from foredraft.engines.bundle.reader import open_bundle, record_file
from foredraft.engines.ort.cpu_backend import CpuBackend
from foredraft.engines.paged.host_backend import HostPagedBackend
from foredraft.engines.paged.inputs import PagedInputs
from foredraft.exporter.layers import float16_fit
from foredraft.runtime.decoding import acceptance
from foredraft.runtime.diagnostics.verify import chi_square, distribution
from foredraft.runtime.diagnostics.verify import run as verifying
from foredraft.runtime.scheduling import step
from support import EOS, edit_json, edit_manifest, invoke, make_bundle, overflowing_model, save_checkpoint

SAMPLES = distribution.SAMPLES


@pytest.fixture(autouse=True)
def few_samples(monkeypatch):
    monkeypatch.setattr(distribution, "SAMPLES", 150)


def verify(bundle, *flags, status=0):
    """The verdict, with its checks by name."""
    result = invoke("verify", bundle, "--json", "--threads", 1, *flags, status=status)
    verdict = json.loads(result.stdout)
    assert verdict["passed"] == (status == 0) and (status == 0 or verdict["cause"] in result.stderr)
    return verdict | {"checks": {check["name"]: check for check in verdict["checks"]}}


def named(verdict, status):
    return [name for name, check in verdict["checks"].items() if check["status"] == status]


def record_again(bundle, name):
    """As if the file had been damaged before its checksum was taken."""
    files, record = json.loads((bundle / "manifest.json").read_text())["files"], record_file(bundle / name)
    edit_manifest(bundle, files=files | {name: {"size": record.size, "sha256": record.sha256}})


@pytest.fixture(params=["fp32", "int8", "int6", "cuda"])
def copy(request, bundles, gpu_bundles, tmp_path):
    """One that verifies trees, one that promises every bit, and a GPU's graph, whose mask is all that it goes by."""
    source = bundles.get(request.param) or gpu_bundles("cuda", "fp16")
    return shutil.copytree(source, tmp_path / "copy")


@pytest.mark.matrix(quick="int6")
@pytest.mark.parametrize("precision", ["fp32", "int8", "int6", "int4"])
def test_a_good_bundle_passes_every_check(bundles, precision):
    verdict = verify(bundles[precision])
    compared = [f"{mode}, {name}" for mode in ("greedy", "seeded") for name in ("auto", "model", "lookup", "recycle")]
    distributions = ["distribution, exact", "distribution, rejection"]
    batch = ["batch"] * (precision != "fp32")  # whose requests take turns
    assert list(verdict["checks"]) == ["checksums", "cache", "mask", "reference", *compared, *distributions, *batch]
    assert set(named(verdict, "skipped")) <= {
        "greedy, auto",
        "seeded, auto",
    }  # drafting needn't pay for so small a model
    assert verdict["tie_margin"] == (0.002 if precision == "fp32" else 0)
    assert verdict["checks"]["greedy, model"]["figures"]["accepted"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("family", SETTINGS)
def test_every_family_passes_with_no_draft_model(family_bundles, family):
    # With its random weights, that one's top tokens are too close to agree in the default precision.
    verdict = verify(family_bundles(family, precision="int8" if family == "qwen3_5_text" else "int6"))
    assert {"reference", "seeded, lookup", "distribution, exact"} <= set(named(verdict, "passed"))
    assert "greedy, model" not in verdict["checks"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "precision", ["int4", *(pytest.param(name, marks=pytest.mark.exhaustive) for name in ("fp16", "int8"))]
)
def test_webgpu_passes(gpu_bundles, software_webgpu, precision):
    verdict = verify(gpu_bundles("webgpu", precision))
    assert (verdict["backend"], verdict["tie_margin"]) == ("webgpu", 0.25) and "reference" in named(verdict, "passed")


@pytest.mark.slow
def test_tensorrt_passes_and_a_damaged_engine_is_named(stand_in, built_bundles, tmp_path):
    stand_in()
    bundle = shutil.copytree(built_bundles(), tmp_path / "copy")
    assert {"mask", "cache", "reference"} <= set(named(verify(bundle), "passed"))
    (engine,) = bundle.glob("engines/draft.*.engine")
    engine.write_bytes(engine.read_bytes()[:-1] + b"?")
    assert f"{engine.name} is damaged" in verify(bundle, status=1)["cause"]


@pytest.mark.matrix(quick="^[23]$")
@pytest.mark.parametrize("context", [2, 3, 9, 70])
def test_any_context_passes(checkpoints, tmp_path, context):
    verdict = verify(make_bundle(tmp_path / "out", *checkpoints, context=context))
    assert named(verdict, "passed")[:4] == ["checksums", "cache", "mask", "reference"]


def test_a_model_that_ends_its_answers_and_samples_by_default_passes(checkpoint, checkpoints, tmp_path):
    ends = list(range(EOS, 272, 9))
    edit_json(checkpoint / "generation_config.json", do_sample=True, top_p=0.5, min_p=0.3, eos_token_id=ends)
    assert "distribution, rejection" in named(
        verify(make_bundle(tmp_path / "out", checkpoint, checkpoints[1])), "passed"
    )


@pytest.mark.slow
def test_a_bundle_without_reference_values_says_that_it_skipped_them(bundle):
    manifest = json.loads((bundle / "manifest.json").read_text())
    del manifest["target"]["reference"], manifest["files"]["target.reference.json"]
    edit_manifest(bundle, **manifest)
    (bundle / "target.reference.json").unlink()
    shown = " ".join(invoke("verify", bundle).stdout.split())
    assert "skipped reference the bundle has no reference values. Export it again" in shown
    assert "below a margin of 0.002" in shown and "Power: 95% against a shift of" in shown


@pytest.mark.parametrize("name", ["target.weights", "draft.weights", "target.onnx", "target.reference.json"])
def test_a_damaged_file_is_named_and_nothing_is_run(bundle, name):
    content = bytearray((bundle / name).read_bytes())
    content[len(content) // 2] ^= 1
    (bundle / name).write_bytes(content)
    verdict = verify(bundle, status=1)
    assert list(verdict["checks"]) == ["checksums"] and f"{name} is damaged" in verdict["cause"]


@pytest.mark.slow
def test_a_damaged_weight_with_a_right_checksum_is_caught_by_the_reference(copy):
    tensors = onnx.load(copy / "target.onnx", load_external_data=False).graph.initializer
    matrices = [{e.key: e.value for e in t.external_data} for t in tensors if t.name.startswith("layer.1/")]
    largest = max(matrices, key=lambda place: int(place["length"]))
    with (copy / "target.weights").open("r+b") as file:
        file.seek(int(largest["offset"]))
        file.write(bytes(int(largest["length"]) // 2))
    record_again(copy, "target.weights")
    verdict = verify(copy, "--backend", "cpu", status=1)
    assert named(verdict, "failed") == ["reference"] and "weights or its engine are wrong" in verdict["cause"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "content",
    [
        "[]",
        '{"tokens": [1], "top_ids": [[999]], "top_logprobs": [[0]]}',
        '{"tokens": [1], "top_ids": [], "top_logprobs": []}',
    ],
)
def test_malformed_reference_values_fail_with_a_remedy(bundle, content):
    (bundle / "target.reference.json").write_text(content)
    record_again(bundle, "target.reference.json")
    assert "holds no valid reference values" in verify(bundle, status=1)["cause"]


def plant_mask(monkeypatch, alter):
    write = inputs.PassInputs.write

    def wrong(self, start, tokens, parents, *counts):
        write(self, start, tokens, parents, *counts)
        alter(self._mask, start, len(tokens))
        self._unsettled = (0, self._span)

    monkeypatch.setattr(inputs.PassInputs, "write", wrong)
    monkeypatch.setenv("FOREDRAFT_KERNELS", "off")  # which have no mask


@pytest.mark.matrix(quick="fp32")
def test_a_mask_that_hides_a_guesss_parent_is_named(copy, monkeypatch):
    plant_mask(monkeypatch, lambda mask, start, rows: mask[1:rows, start].fill(graph_io.HIDDEN))
    verdict = verify(copy, "--backend", "cpu", status=1)
    assert named(verdict, "failed")[0] == "mask" and "mask or the positions are wrong" in verdict["cause"]


def test_a_row_table_that_makes_a_chain_of_a_tree_is_named(bundles, monkeypatch):
    write = PagedInputs.write

    def chained(self, parts):
        write(self, [(*placed, part._replace(parents=range(-1, len(part.tokens) - 1))) for *placed, part in parts])

    monkeypatch.setattr(PagedInputs, "write", chained)
    assert "mask or the positions are wrong" in verify(bundles["int6"], status=1)["cause"]


@pytest.mark.slow
@pytest.mark.parametrize("copy", ["fp32", "cuda"], indirect=True)
@pytest.mark.parametrize("beyond", [0, 64], ids=["other branches", "all slots"])
def test_a_mask_that_shows_too_much_is_named(copy, monkeypatch, beyond):
    plant_mask(monkeypatch, lambda mask, start, rows: mask[:, start : start + rows + beyond].fill(0))
    assert "mask or the positions are wrong" in verify(copy, "--backend", "cpu", status=1)["cause"]


@pytest.mark.matrix(quick="int6-a draft")
@pytest.mark.parametrize("after", ["any pass", "a draft"])
def test_a_cache_that_is_not_rolled_back_is_named(copy, monkeypatch, after):
    kind = HostPagedBackend if open_bundle(copy).manifest.target.has_kernels else CpuBackend
    forward = kind.forward

    def appending(self, passes):
        """Writes after the last pass, wherever it is told to."""
        if 0 not in passes or len(passes) > 1:
            return forward(self, passes)
        start, tokens, _, num_logits, *_ = passes[0]
        start = start and min(max(start, getattr(self, "end", 0)), 300)
        self.end = start + len(tokens) if after == "any pass" or num_logits > 1 else 0
        return forward(self, {0: passes[0]._replace(start=start)})

    monkeypatch.setattr(kind, "forward", appending)
    verdict = verify(copy, "--backend", "cpu", status=1)
    assert named(verdict, "failed")[0] == "cache" and "cache is not rolled back" in verdict["cause"]
    assert "greedy, model" in named(verdict, "failed")


def test_a_trees_rejected_rows_left_in_place_are_named(bundles, monkeypatch):
    monkeypatch.setattr(CpuBackend, "commit", lambda self, sequence, start, rows: None)
    verdict = verify(bundles["fp32"], status=1)
    assert "mask" in named(verdict, "passed") and "cache is not rolled back" in verdict["cause"]


@pytest.mark.slow
def test_requests_that_share_a_cache_are_named(bundles, monkeypatch):
    write = PagedInputs.write

    def shared(self, parts):
        write(self, [(first, seq_id - 4 * (seq_id >= 4 and len(parts) == 8), part) for first, seq_id, part in parts])

    monkeypatch.setattr(PagedInputs, "write", shared)
    verdict = verify(bundles["int8"], status=1)
    assert named(verdict, "failed") == ["batch"] and "wrong for batches" in verdict["cause"]


@pytest.mark.slow
def test_an_exact_rule_that_favours_the_draft_is_named_with_position_and_margin(bundles, monkeypatch):
    def wrong(draft, choose):
        return acceptance.accept_exact(
            draft, lambda row, path: draft.tokens[0] if row == 0 < len(draft.tokens) else choose(row, path)
        )

    monkeypatch.setattr(step, "accept_exact", wrong)
    verdict = verify(bundles["int8"], status=1)
    assert {"greedy, model", "seeded, model", "distribution, exact"} <= set(named(verdict, "failed"))
    assert "acceptance rule is wrong" in verdict["cause"]
    found = verdict["checks"]["greedy, model"]["differences"][0]
    assert found["origin"] == "model" and found["margin"] > 0 and not found["tie"]
    shown = " ".join(invoke("verify", bundles["int8"], status=1).stdout.split())
    assert (
        "FAILED greedy, model" in shown
        and f"position {found['position']}: " in shown
        and f"margin {found['margin']:.3g}" in shown
    )


@pytest.mark.slow
def test_a_rejection_rule_that_favours_the_draft_is_caught_by_the_distribution_alone(bundles, monkeypatch):
    class Lenient:
        """Accepts at twice the probability, and so never a token that the target rules out."""

        def __init__(self, random):
            self.choice, self.random = random.choice, lambda: random.random() / 2

    monkeypatch.setattr(distribution, "SAMPLES", SAMPLES)
    monkeypatch.setattr(
        step,
        "accept_rejection",
        lambda chain, probs, random: acceptance.accept_rejection(chain, probs, Lenient(random)),
    )
    verdict = verify(bundles["int8"], status=1)
    assert named(verdict, "failed") == ["distribution, rejection"] and "favours the draft" in verdict["cause"]
    assert "p = " in verdict["checks"]["distribution, rejection"]["detail"]


@pytest.mark.slow
@pytest.mark.parametrize(("noise", "status"), [(0.1, 0), (1.5, 1)])
def test_a_difference_passes_only_below_the_margin(bundles, monkeypatch, noise, status):
    """Rounding is simulated in the passes that verify a draft, and the margin is that of fp16."""
    forward, random = HostPagedBackend.forward, np.random.default_rng(0)

    def rounding(self, passes):
        found = forward(self, passes)
        if self.limits.sequences > 1:  # the batch check
            return found
        scores, num_logits = found[0], passes[0].num_logits
        for row in range(num_logits) if 1 < num_logits <= 5 else ():
            scores.logits(row)[:] += random.uniform(-noise, noise, self.limits.vocabulary)
            scores.top_ids[row, 0] = scores.logits(row).argmax()
        return found

    monkeypatch.setattr(HostPagedBackend, "forward", rounding)
    monkeypatch.setattr(verifying, "tie_margin", lambda graph: 0.25)
    checks = verify(bundles["int8"], status=status)["checks"].values()
    differences = [difference for check in checks for difference in check["differences"]]
    assert differences and all(difference["tie"] == (difference["margin"] < 0.25) for difference in differences)
    for check in filter(lambda check: check["differences"], checks):
        assert (check["status"] == "passed") == all(difference["tie"] for difference in check["differences"])
        assert "acceptance rule" not in (check["cause"] or "") or status


def test_quick_checks_the_checksums_and_reference_values_alone(gpu_bundles, monkeypatch):
    bundle = gpu_bundles("tensorrt", "fp16")
    verdict = json.loads(invoke("verify", bundle, "--quick", "--backend", "cpu", "--json").stdout)
    assert [(check["name"], check["status"]) for check in verdict["checks"]] == [
        ("checksums", "passed"),
        ("reference", "passed"),
    ]
    monkeypatch.setattr(graph_io, "HIDDEN", 0.0)
    inputs._shape_of_tree.cache_clear()
    try:
        assert "FAILED   reference" in invoke("verify", bundle, "--quick", "--backend", "cpu", status=1).stdout
    finally:
        inputs._shape_of_tree.cache_clear()


STOPPING = """
import sys
from foredraft import cli
from foredraft.runtime.diagnostics.verify import run
run.check_answers = lambda *arguments: sys.exit(sys.stdin.read())
cli.main()
"""


@pytest.mark.parametrize("flags", [[], ["--json"]], ids=str)
def test_a_pipe_gets_each_result_before_the_next_check_ends(bundles, flags):
    command = [sys.executable, "-c", STOPPING, "verify", bundles["fp32"], *flags]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, env=environment, text=True, **pipes) as process:
        watchdog = threading.Timer(60, process.kill)
        watchdog.start()
        lines = [(process.stderr if flags else process.stdout).readline() for _ in range(4)]
        assert process.poll() is None
        watchdog.cancel()
    assert [line.split()[:2] for line in lines] == [
        ["ok", name] for name in ("checksums", "cache", "mask", "reference")
    ]


def test_an_overflow_is_a_failure_with_its_remedy(tmp_path, monkeypatch, unchecked_export):
    model = overflowing_model()
    model.model.embed_tokens.weight.data[:, 0] = 10
    monkeypatch.setattr(float16_fit, "rescaling", lambda x: 1)
    bundle = make_bundle(tmp_path / "out", save_checkpoint(tmp_path / "in", model), None, "fp16", backend="cuda")
    assert "bf16" in verify(bundle, "--backend", "cpu", status=1)["cause"]


def test_what_is_no_bundle_is_an_error_and_no_verdict(checkpoints, tmp_path):
    for path, message in ((checkpoints[0], "is a checkpoint"), (tmp_path / "absent", "does not exist")):
        result = invoke("verify", path, status=1)
        assert message in result.stderr and not result.stdout


def test_the_p_value_is_pearsons():
    probs, counts = [0.4, 0.3, 0.2, 0.1], [1250, 850, 620, 280]
    found = chi_square.goodness_of_fit(Counter(dict(enumerate(counts))), dict(enumerate(probs)))
    assert found.p_value == pytest.approx(chisquare(counts, 3000 * np.array(probs)).pvalue, rel=0.05)
    assert chi_square.goodness_of_fit(Counter({0: 2999, 9: 1}), {0: 1.0}).p_value == 0


@pytest.mark.slow
def test_the_stated_power_is_real(monkeypatch):
    """Against the shift that is hardest to see: half of the probability gains what the other half loses."""
    monkeypatch.setattr(chi_square, "_SIMULATIONS", 20_000)
    monkeypatch.setattr(chi_square, "LEVEL", 0.01)
    random = np.random.default_rng(0)
    half = random.dirichlet([2] * 10) / 2
    probs = dict(enumerate([*half, *half]))

    def tests_of(distance, count):
        shifted = np.concatenate([half * (1 + 2 * distance), half * (1 - 2 * distance)])
        return [
            chi_square.goodness_of_fit(Counter(dict(enumerate(row))), probs)
            for row in random.multinomial(SAMPLES, shifted, count)
        ]

    right = tests_of(0, 20)
    assert sum(each.p_value < 0.01 for each in right) <= 1
    assert sum(each.p_value < 0.01 for each in tests_of(right[0].detectable, 60)) >= 53
    assert sum(each.p_value < 0.01 for each in tests_of(right[0].detectable / 2, 20)) < 12
