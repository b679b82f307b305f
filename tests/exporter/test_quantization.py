"""Rounding weights, calibrating for it, and trimming a draft's head."""

import copy
from contextlib import closing

import numpy as np
import pytest
import torch
from scipy.special import log_softmax
from tokenizers import Tokenizer as Pieces
from tokenizers import models

from families import EACH_KIND, tiny_family
from foredraft import Generator
from foredraft.exporter.calibration.activations import calibration_tokens
from foredraft.exporter.calibration.numpy_dialect import NumpyDialect
from foredraft.exporter.checkpoint.reader import Checkpoint
from foredraft.exporter.checkpoint.tokenizer_files import gather_text_files
from foredraft.exporter.dialects.cpu.dialect import CpuDialect
from foredraft.exporter.families import FAMILIES, read_family
from foredraft.exporter.families.gpt2 import levelled
from foredraft.exporter.graph import logits as scores
from foredraft.exporter.graph.dialect import Plan
from foredraft.exporter.graph.writer import GraphWriter
from foredraft.exporter.quantization import quantize
from foredraft.runtime.text.tokenizer import Tokenizer
from support import (
    VOCABULARY,
    edit_json,
    encode,
    make_bundle,
    open_target,
    reference_logits,
    run_pass,
    save_checkpoint,
    tiny_model,
)

TEXT = encode("A text that the calibration has not seen: 42 owls, one barn, and a long winter.")


@pytest.mark.parametrize("seed", range(20))
def test_rounding_errs_by_half_a_step_at_most_and_clipping_only_lowers_the_error(seed, monkeypatch):
    random = np.random.default_rng(seed)
    inputs, bits, signed = int(random.integers(1, 100)), int(random.choice([4, 8])), bool(seed % 2)
    block = int(random.choice([32, inputs]))
    weight = (random.normal(size=(9, inputs)) * 10.0 ** random.integers(-1, 3)).astype(np.float32)
    weight[0], weight[1], weight[2] = 0, abs(weight[1]), -abs(weight[2])

    def errors():
        values, scales = quantize.blocked(weight, bits, block, signed_scales=signed)
        assert signed or ((scales > 0).all() and (scales.astype(np.float16) == scales).all())
        assert -(2 ** (bits - 1)) <= values.min() and values.max() < 2 ** (bits - 1) and not values[:, inputs:].any()
        assert (abs(values[1:].astype(int)).reshape(8, -1, block).max(axis=2) >= 2 ** (bits - 1) - 1).all()
        steps = np.repeat(scales, block, axis=1)[:, :inputs]
        return values[:, :inputs] * steps - weight, abs(steps)

    clipped, _ = errors()
    monkeypatch.setattr(quantize, "_CLIPPINGS", (1.0,))
    plain, steps = errors()
    # A signed scale leaves the other side a step short.
    assert (abs(plain) <= (1 if signed else 0.5001) * steps).all()
    assert np.square(clipped).sum() <= np.square(plain).sum() * 1.01


@pytest.mark.matrix(quick=EACH_KIND)
@pytest.mark.parametrize("family", [*FAMILIES, "odd heads"])
def test_calibration_sees_the_inputs_that_transformers_computes(tmp_path, family, monkeypatch):
    model, seen = tiny_family(family) if family in FAMILIES else tiny_model(head_dim=20), []
    model = copy.deepcopy(model)  # for the hooks
    checkpoint = Checkpoint(str(save_checkpoint(tmp_path / "checkpoint", model)))
    native = read_family(checkpoint.config)
    shape = native.shape
    sequences = calibration_tokens(gather_text_files(checkpoint), shape.vocabulary, 384)
    ends = ("mlp.down_proj", "mlp.c_proj", ".w2", "mlp.output_linear")
    downs = [layer for path, layer in model.named_modules() if path.endswith(ends)]
    mixtures = [layer for path, layer in model.named_modules() if path.endswith(".experts")]
    inputs = {layer: [] for layer in ((mixtures or downs)[-1], model.lm_head)}
    for layer in inputs:
        layer.register_forward_hook(lambda layer, given, _: inputs[layer].append(given[0].flatten(0, -2)))
    for ids in sequences:
        reference_logits(model, ids)

    monkeypatch.setattr(CpuDialect, "_linear", lambda self, x, linear, *_: seen.append(linear.input_power) or x + "'")
    routed = []
    monkeypatch.setattr(CpuDialect, "_experts", lambda self, x, block: routed.append(block.router.input_power) or x)
    with (tmp_path / "weights").open("wb") as weights:
        dialect = CpuDialect(GraphWriter(weights, ""), shape, Plan("int4", 384))
        native.build(
            NumpyDialect(dialect, shape, sequences, calibrates=True), checkpoint.open_tensors(lambda share: None)
        )
    assert len(sequences) > 5
    spreads = levelled(model.lm_head.weight.data.numpy())[2] if family == "gpt2" else 1
    for power, given in zip(
        [routed[-1] if mixtures else seen[-2], seen[-1] / spreads**2], inputs.values(), strict=True
    ):
        np.testing.assert_allclose(power, torch.cat(given).square().mean(0), rtol=1e-3)


@pytest.mark.parametrize("backend", ["cpu", "tensorrt", "cuda"])
def test_calibration_halves_int4s_error_where_some_channels_are_loud(tmp_path, monkeypatch, unchecked_export, backend):
    model = tiny_model(num_hidden_layers=3, initializer_range=0.05)
    for layer in model.model.layers:  # the same function, with a few activations larger and their weights smaller
        layer.post_attention_layernorm.weight.data[::16] *= 30
        for linear in (layer.mlp.gate_proj, layer.mlp.up_proj):
            linear.weight.data[:, ::16] /= 30
    checkpoint = save_checkpoint(tmp_path / "checkpoint", model)
    exact = log_softmax(reference_logits(model, TEXT), axis=1)

    def divergence(name):
        with Generator(make_bundle(tmp_path / name, checkpoint, None, "int4", backend=backend), "cpu") as generator:
            return (np.exp(exact) * (exact - log_softmax(generator.logits(TEXT), axis=1))).sum(axis=1).mean()

    calibrated = divergence("calibrated")
    monkeypatch.setattr(quantize, "balance", lambda linear: None)
    assert calibrated < divergence("plain") / 2


@pytest.mark.parametrize("template", [None, "{{ raise_exception('No.') }}"])
def test_calibration_does_without_a_chat_template(checkpoint, tmp_path, template):
    edit_json(checkpoint / "tokenizer_config.json", chat_template=template)
    with Generator(make_bundle(tmp_path / "out", checkpoint, precision="int4")) as generator:
        assert len(generator.generate("a", max_tokens=3).token_ids) == 3


def test_likely_tokens_are_the_first_and_also_characters_and_end_tokens_numbered_last():
    pieces = [*(f"word{n}" for n in range(20)), "e", ".", "<end>", "rare"]
    tokenizer = Tokenizer(Pieces(models.BPE({piece: n for n, piece in enumerate(pieces)}, [])).to_str(), "")
    assert scores.likely_tokens(tokenizer, (22, 99), 24, count=8).tolist() == [0, 1, 2, 3, 4, 20, 21, 22]
    assert scores.likely_tokens(tokenizer, (22,), 24, count=24) is None


@pytest.mark.parametrize("backend", ["cpu", "tensorrt", "cuda"])
def test_a_trimmed_head_scores_its_tokens_as_the_whole_head_does(checkpoints, tmp_path, model, backend):
    bundle = make_bundle(tmp_path / "out", checkpoints[0], checkpoints[0], backend=backend, draft_vocabulary=120)
    with closing(open_target(bundle, "draft")) as draft:
        result = run_pass(draft, 0, TEXT[:9], range(-1, 8), 9)
        logits = np.array([result.logits(row) for row in range(9)])
        assert result.top_ids.tolist() == np.argsort(-logits, axis=1)[:, :64].tolist()
    kept = logits[0] > -1e3
    assert logits.shape == (9, VOCABULARY) and kept.sum() == 120 and not kept[:120].all()
    np.testing.assert_allclose(logits[:, kept], reference_logits(model, TEXT[:9])[:, kept], atol=1e-3, rtol=0)
    with Generator(bundle, "cpu") as generator:
        for options in ({}, {"temperature": 1, "seed": 0}):
            plain = generator.generate("the", max_tokens=60, speculate="off", **options)
            drafted = generator.generate("the", max_tokens=60, draft_tokens=2, **options)
            assert drafted.token_ids == plain.token_ids and drafted.stats.accepted and not kept[plain.token_ids].all()
