"""Drafter checkpoints with random weights, as their reference packages write and run them.

Each maker saves one for a target, and returns `reference(tokens, path)`: the logits for what follows both, over the
target's vocabulary, with NaN for a token that the drafter lacks.
"""

import copy
import functools
import json
import sys
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from foredraft.runtime.decoding.draft import Draft
from foredraft.runtime.decoding.passes import run
from foredraft.runtime.decoding.token_sequence import TokenSequence
from support import path_to, save_checkpoint, sequence_of, tiny_model

BLOCK = 5


@functools.cache
def deep_model():
    """Deep enough for the layers that a drafter reads by default to differ."""
    return tiny_model(num_hidden_layers=7, intermediate_size=64)


@functools.cache
def speculators():
    """Its models import its training data's readers, whose dependencies aren't installed."""
    sys.modules |= {name: mock.MagicMock(__spec__=None) for name in ("datasets", "hs_connectors")}
    try:
        import speculators.models
    finally:
        del sys.modules["datasets"], sys.modules["hs_connectors"]
    return speculators


def hidden_states(target, tokens):
    with torch.no_grad():
        return target(torch.tensor([tokens]), output_hidden_states=True).hidden_states


def fill(module):
    torch.manual_seed(3)
    for parameter in module.parameters():
        parameter.data.normal_(*((1, 0.2) if parameter.ndim == 1 else (0, 0.1)))
    return module.eval().requires_grad_(False)


def layer_config(target, family, **changes):
    sizes = {"vocab_size": target.config.vocab_size, "hidden_size": target.config.hidden_size, "intermediate_size": 48}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 12, "num_hidden_layers": 1}
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 300.0}}
    return transformers.AutoConfig.for_model(family, **sizes | rope | changes, attn_implementation="sdpa")


def speculators_model(kind, target, layers, reduced, **settings):
    """With `reduced`, it has a scattered half of the target's tokens."""
    package, vocabulary = speculators(), target.config.vocab_size
    ids = torch.arange(vocabulary)
    if reduced:
        ids = torch.randperm(vocabulary, generator=torch.Generator().manual_seed(0))[: vocabulary // 2].sort().values
    about = package.SpeculatorsConfig(
        algorithm=kind.lower(),
        proposal_methods=[package.proposals.GreedyTokenProposalConfig()],
        default_proposal_method="greedy",
        verifier=package.VerifierConfig(name_or_path=None, architectures=[]),
    )
    config = getattr(package.models, f"{kind}SpeculatorConfig")(
        transformer_layer_config=layers, draft_vocab_size=len(ids), speculators_config=about, **settings
    )
    model = fill(getattr(package.models, f"{kind}DraftModel")(config))
    if reduced:
        model.d2t[:], model.t2d[ids] = ids - torch.arange(len(ids)), True
    return model, ids


class UpToAConstant(np.ndarray):
    """Log probabilities, where a reference gives no logits."""


class Biased(NamedTuple):
    """DSpark's logits, and those before the previous token's bias."""

    logits: np.ndarray
    unbiased: np.ndarray


def spread(logits, ids, target):
    whole = np.full(target.config.vocab_size, np.nan, np.float32)
    whole[ids] = logits
    return whole


def eagle3_reference(model, target, taps, ids, states_of=hidden_states):
    def reference(tokens, path):
        states = states_of(target, tokens[:-1])
        states = torch.nn.functional.pad(torch.cat([states[tap] for tap in taps], -1), (0, 0, 0, len(path)))
        following, logits = torch.tensor([[*tokens[1:], *path]]), []
        with model.lm_head.register_forward_hook(lambda *seen: logits.append(seen[-1])), torch.no_grad():
            model(states, following, torch.zeros_like(following), ttt_steps=len(path) + 1)
        return spread(logits[-1][0, len(tokens) - 2], ids, target)

    return reference


def eagle3(folder, target, family="llama", layers=1, **settings):
    """In the layout of `speculators`."""
    deepest = target.config.num_hidden_layers - 1
    taps = sorted({0, deepest // 2, deepest})
    config, reduced = layer_config(target, family, num_hidden_layers=layers), target.config.vocab_size > 8
    model, ids = speculators_model("Eagle3", target, config, reduced, eagle_aux_hidden_state_layer_ids=taps, **settings)
    model.save_pretrained(folder)
    return eagle3_reference(model, target, taps, ids)


def eagle3_midlayer(folder, target, pickled=True, taps=None, **settings):
    """In the layout of its authors, which has no embedding and a flat config."""
    config, count = layer_config(target, "llama"), target.config.num_hidden_layers
    model, ids = speculators_model("Eagle3", target, config, reduced=True)
    model.embed_tokens.weight.data = target.get_input_embeddings().weight.data
    kept = {k: v for k, v in model.state_dict().items() if not k.startswith(("embed_tokens", "verifier"))}
    kept = {name.replace("layers.0.", "midlayer."): tensor for name, tensor in kept.items()}
    folder.mkdir()
    (torch.save if pickled else save_file)(kept, folder / ("pytorch_model.bin" if pickled else "model.safetensors"))
    flat = config.to_diff_dict() | {"architectures": ["LlamaForCausalLM"], "draft_vocab_size": len(ids)} | settings
    (folder / "config.json").write_text(json.dumps(flat))
    return eagle3_reference(model, target, taps or [2, count // 2, count - 3], ids)


def dflash(folder, target, extras=None, second=None, **changes):
    """In the layout of its authors. `second` are the settings that make it DFlash 2."""
    from dflash.model import DFlash2DraftModel, DFlashDraftModel, extract_context_feature

    count = target.config.num_hidden_layers
    own = {"mask_token_id": 3, "target_layer_ids": sorted({0, count // 2, count - 1})} if extras is None else extras
    settings = {
        "num_hidden_layers": 2,
        "num_target_layers": count,
        "block_size": BLOCK,
        "dflash_config": own | (second or {}),
    }
    model = fill(
        (DFlash2DraftModel if second else DFlashDraftModel)(layer_config(target, "qwen3", **settings | changes))
    )
    for name, parameter in model.named_parameters():
        parameter.data *= 6 if name.endswith(("base_kernel", "codebook.weight")) else 1
    for layer in model.layers if own.get("causal_head") else ():  # which is all that JetSpec changes
        layer.self_attn.is_causal = True
    model.config.auto_map = {"AutoModel": "dflash.DFlashDraftModel"}
    model.save_pretrained(folder)

    @torch.no_grad()
    def reference(tokens, path):
        block = torch.tensor([[tokens[-1], *[3] * (BLOCK - 1)]])
        hidden = model(
            target_hidden=extract_context_feature(hidden_states(target, tokens[:-1]), model.target_layer_ids),
            noise_embedding=target.get_input_embeddings().weight[block] * own.get("input_embedding_scale", 1),
            position_ids=torch.arange(len(tokens) - 1 + BLOCK)[None],
        )
        if not second:
            return model.compute_logits(hidden, target.lm_head)[0, len(path) + 1].numpy()
        before = torch.tensor([[*tokens, *path][-1]])
        _, ids, chances = model.propose(hidden[:, len(path) + 1, None], before, target.lm_head, temperature=1.0)
        return spread(chances[0, 0].log(), ids[0, 0], target).view(UpToAConstant)

    return reference


def dflash_speculators(folder, target, reduced=True, **settings):
    taps, config = [1, 4], layer_config(target, "qwen3", num_hidden_layers=2)
    settings |= {"aux_hidden_state_layer_ids": taps, "mask_token_id": 3, "block_size": BLOCK}
    model, ids = speculators_model("DFlash", target, config, reduced, **settings)
    model.embed_tokens.weight.data = target.get_input_embeddings().weight.data
    if not reduced:
        model.lm_head.weight.data = target.lm_head.weight.data
    model.save_pretrained(folder)

    @torch.no_grad()
    def reference(tokens, path):
        padded = [*tokens, *[0] * (BLOCK + 1)]
        states, given = hidden_states(target, padded), torch.tensor([padded])
        anchor = (torch.arange(len(padded)) == len(tokens) - 1)[None]
        read = torch.cat([states[tap] for tap in taps], -1)
        logits = model._backbone_forward(read, given, anchor, states[-1], torch.zeros_like(given), max_anchors=1)[1]
        return spread(logits[0, len(path) + (not model.config.sample_from_anchor)], ids, target)

    return reference


def dspark(folder, target, reduced=None, strength=3, **settings):
    """In the layout of `speculators`. At the default `strength`, its bias is about as large as its logits."""
    reduced = target.config.vocab_size > 8 if reduced is None else reduced
    taps = sorted({1, target.config.num_hidden_layers - 1})
    config = layer_config(target, "qwen3", num_hidden_layers=2)
    settings = {
        "aux_hidden_state_layer_ids": taps,
        "mask_token_id": 3,
        "block_size": BLOCK,
        "markov_rank": 24,
    } | settings
    model, ids = speculators_model("DSpark", target, config, reduced, **settings)
    model.embed_tokens.weight.data = target.get_input_embeddings().weight.data
    if not reduced:
        model.lm_head.weight.data = target.lm_head.weight.data
    if model.markov_head:
        model.markov_head.markov_w1.weight.data *= 10
        model.markov_head.markov_w2.weight.data *= strength
    model.save_pretrained(folder)

    @torch.no_grad()
    def reference(tokens, path):
        padded = [*tokens, *path, *[0] * (BLOCK + 1)]
        states, given = hidden_states(target, padded), torch.tensor([padded])
        anchor = (torch.arange(len(padded)) == len(tokens) - 1)[None]
        read, found = torch.cat([states[tap] for tap in taps], -1), []
        with (
            model.lm_head.register_forward_hook(lambda *seen: found.append(seen[-1])),
            mock.patch("speculators.models.dspark.core.compute_metrics", lambda x, *_, **__: (found.append(x), None)),
        ):
            model(read, given, anchor, states[-1], torch.zeros_like(given), max_anchors=1)
        row = len(path) + (not model.config.sample_from_anchor)
        unbiased, biased = (spread(logits[0, row], ids, target) for logits in found)
        return Biased(biased, unbiased) if model.markov_head else unbiased

    return reference


def dspark_flat(folder, target, layout, **settings):
    """The same weights, as its authors, SpecForge or Liquid save them. All count the layers whose output is read."""
    reference = dspark(folder, target, reduced=False, **settings)
    saved = json.loads((folder / "config.json").read_text())
    tensors = {
        k: v for k, v in load_file(folder / "model.safetensors").items() if not k.startswith(("lm_head", "embed"))
    }
    taps = {"mask_token_id": 3, "target_layer_ids": [tap - 1 for tap in saved["aux_hidden_state_layer_ids"]]}
    bias = {key: saved[key] for key in ("markov_rank", "markov_head_type", "enable_confidence_head")}
    depth = {"num_target_layers": target.config.num_hidden_layers}
    if layout == "deepspec":
        own = {"architectures": ["Qwen3DSparkModel"]} | taps | bias | depth
        tensors["lm_head.weight"] = target.lm_head.weight.data.clone()
        tensors["embed_tokens.weight"] = target.get_input_embeddings().weight.data.clone()
    elif layout == "specforge":
        own = {"architectures": ["DSparkDraftModel"], "auto_map": {"AutoModel": "dspark.DSparkDraftModel"}} | depth
        own["dflash_config"] = taps | bias | {"projector_type": "dspark", "attention_mode": "gqa"}
    else:
        own = {
            "architectures": ["Lfm2DSparkDraftModel"],
            "dflash_config": taps | depth,
            "rope_is_neox_style": False,
        } | bias
        size = saved["transformer_layer_config"]["head_dim"]
        for name, tensor in tensors.items():
            if name.endswith(("q_proj.weight", "k_proj.weight", "q_norm.weight", "k_norm.weight")):
                halves = tensor.unflatten(0, (-1, size)).chunk(2, dim=1)
                tensors[name] = torch.stack(halves, dim=2).flatten(0, 2)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(saved["transformer_layer_config"] | {"block_size": BLOCK} | own))
    return reference


def medusa(folder, target, layers=1, heads=BLOCK - 1, prefix=""):
    """From section 2.1.1 of the paper (Cai et al., 2024): head k is W2 (SiLU(W1 h) + h). The config miscounts."""
    width, vocabulary, weights = target.config.hidden_size, target.config.vocab_size, {}
    torch.manual_seed(3)
    for head in range(heads):
        for layer in range(layers):
            weights[f"{head}.{layer}.linear.weight"] = 0.1 * torch.randn(width, width)
            weights[f"{head}.{layer}.linear.bias"] = 0.1 * torch.randn(width)
        weights[f"{head}.{layers}.weight"] = 0.1 * torch.randn(vocabulary, width)
    if prefix:  # with the whole target
        target.save_pretrained(folder)
        stored = load_file(folder / "model.safetensors") | {prefix + name: value for name, value in weights.items()}
        save_file(stored, folder / "model.safetensors")
    else:
        folder.mkdir()
        torch.save(weights, folder / "medusa_lm_head.pt")
    config = (target.config.to_dict() if prefix else {}) | {"medusa_num_heads": 2, "medusa_num_layers": 1}
    (folder / "config.json").write_text(json.dumps(config))
    return medusa_reference(weights, target, layers)


def medusa_reference(weights, target, layers=1):
    def reference(tokens, path):
        state, head = hidden_states(target, tokens[:-1])[-1][0, -1], len(path)
        for layer in range(layers):
            first, bias = (weights[f"{head}.{layer}.linear.{part}"].float() for part in ("weight", "bias"))
            state = torch.nn.functional.silu(first @ state + bias) + state
        return (weights[f"{head}.{layers}.weight"].float() @ state).numpy()

    return reference


def assistant(folder, target, **settings):
    """Gemma 4's, run as transformers' candidate generator runs it."""
    text = target.config.to_dict() | {"hidden_size": 32, "intermediate_size": 48, "enable_moe_block": False}
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "use_double_wide_mlp": False}
    text |= {"num_kv_shared_layers": text["num_hidden_layers"]}
    settings = {"use_ordered_embeddings": True, "num_centroids": 16, "centroid_intermediate_top_k": 5} | settings
    kind = target.config.model_type.replace("_text", "_assistant")
    config = transformers.AutoConfig.for_model(
        kind, text_config=text, backbone_hidden_size=target.config.hidden_size, **settings
    )
    model = fill(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"))
    for layer in model.model.layers:
        layer.layer_scalar.fill_(0.9)
        layer.self_attn.q_norm.weight.data *= 0.3
    if model.masked_embedding:
        model.masked_embedding.token_ordering[:] = torch.randperm(target.config.vocab_size)
    model.save_pretrained(folder)

    @torch.no_grad()
    def reference(tokens, path):
        read = target.get_decoder()(torch.tensor([tokens[:-1]]), return_shared_kv_states=True, use_cache=False)
        state = read.last_hidden_state[:, -1:]
        for token in (tokens[-1], *path):
            given = torch.cat([target.get_input_embeddings()(torch.tensor([[token]])), state], dim=-1)
            anchor = torch.tensor([[len(tokens) - 1]])
            found = model(inputs_embeds=given, position_ids=anchor, shared_kv_states=read.shared_kv_states)
            state, logits = found.last_hidden_state, found.logits[0, 0].numpy()
        return np.where(logits > logits.min(), logits, np.nan) if model.masked_embedding else logits

    return reference


def with_mtp(folder, target, prefix="model."):
    """Saves the target with a random head beside it, by the names of published checkpoints."""
    from transformers.modeling_layers import MtpModel

    configured = copy.deepcopy(target)
    configured.config.num_mtp_layers, configured.config.mtp_layer_types = 1, ["full_attention"]
    head = MtpModel(configured, 1).eval()
    fill(head.layers)
    own_names = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "eh_proj": "fc", "post_norm": "norm"}
    save_checkpoint(folder, target)
    stored = {name.replace("model.", prefix, 1): data for name, data in load_file(folder / "model.safetensors").items()}
    for name, data in head.layers[0].state_dict().items():
        module, _, rest = name.partition(".")
        stored[f"mtp.{own_names.get(module, 'layers.0')}.{rest}"] = data
    save_file(stored, folder / "model.safetensors")

    @torch.no_grad()
    def reference(tokens, path):
        states = hidden_states(target, tokens[:-1])[-1]
        for depth in range(len(path) + 1):
            following = torch.tensor([[*tokens[1:], *path[:depth]]])
            positions = 1 + torch.arange(following.shape[1])[None]
            found = head.forward_layer(0, states, positions, None, input_ids=following)
            states = torch.cat([states, found[:, -1:]], dim=1)
        return target.lm_head(found[0, -1]).numpy()

    return reference


KINDS = {"eagle3": eagle3, "dflash": dflash, "medusa": medusa}
_SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True, "sliding_window": 9}
_SECOND = {"conv_kernel_size": 3, "conv_group_size": 16, "selector_rank": 8, "selector_top_k": 16}
_IDS = "eagle_aux_hidden_state_layer_ids"
VARIANTS = KINDS | {
    "eagle3, normed": functools.partial(eagle3, norm_before_residual=True, fc_norm=True, norm_output=True),
    "eagle3, two qwen3 layers": functools.partial(eagle3, family="qwen3", layers=2, norm_before_fc=True),
    "eagle3, midlayer": eagle3_midlayer,
    "eagle3, outputs named": functools.partial(
        eagle3_midlayer, pickled=False, taps=[2, 4, 6], eagle_config={_IDS: [1, 3, 5]}
    ),
    "eagle3, inputs named": functools.partial(eagle3_midlayer, taps=[2, 4, 6], eagle_config={_IDS: [2, 4, 6]}),
    "dflash, sliding": functools.partial(dflash, **_SLIDING),
    "dflash, scaled": functools.partial(
        dflash, extras={"mask_token_id": 3, "input_embedding_scale": 2.0, "output_multiplier": 0.5}
    ),
    "dflash, capped": functools.partial(dflash, extras={"mask_token_id": 3, "final_logit_softcapping": 2.0}),
    "dflash, causal": functools.partial(dflash, extras={"mask_token_id": 3, "causal_head": True}),
    "dflash, second": functools.partial(dflash, second=_SECOND, is_causal=False, **_SLIDING),
    # With so few candidates, float16 chooses the same ones.
    "dflash, second of two": functools.partial(
        dflash, second=_SECOND | {"selector_top_k": 2}, is_causal=False, **_SLIDING
    ),
    "dflash, speculators": dflash_speculators,
    "dflash, from the anchor": functools.partial(dflash_speculators, reduced=False, sample_from_anchor=True),
    "dspark": dspark,
    "dspark, gated": functools.partial(dspark, markov_head_type="gated", sample_from_anchor=False),
    "dspark, deepspec": functools.partial(dspark_flat, layout="deepspec"),
    "dspark, no bias": functools.partial(dspark_flat, layout="deepspec", markov_rank=0, enable_confidence_head=False),
    "dspark, specforge": functools.partial(dspark_flat, layout="specforge"),
    "dspark, liquid": functools.partial(dspark_flat, layout="liquid"),
    "medusa, with its target": functools.partial(medusa, layers=2, prefix="medusa_head."),
}


def branch_difference(scores, expected):
    """The candidates must have their own logits, and those must be the largest of the whole vocabulary."""
    ids, logits = scores.top_ids[0], scores.top_logits[0]
    largest = -np.sort(-expected.logits)[: len(ids)]
    assert len(set(ids)) == len(ids) and (scores.logits(0)[ids] == logits).all()
    return float(np.abs([logits - expected.logits[ids], logits - largest]).max())


def difference(scores, expected, row=0):
    if isinstance(expected, Biased):
        is_on_a_branch = scores.features is None
        return branch_difference(scores, expected) if is_on_a_branch else difference(scores, expected.unbiased)
    found, known = scores.logits(row), ~np.isnan(expected)
    assert (found[~known] == -1e4).all() and found[scores.top_ids[row, 0]] == found.max()
    differences = np.asarray(found - expected)[known]
    return float(np.ptp(differences) if isinstance(expected, UpToAConstant) else np.abs(differences).max())


def check_depths(tree, tokens, reference, random, skips):
    """A random tree, a depth to a pass. With `skips`, the second depth is not asked for."""
    tree.clear()
    paths, worst = [()], 0.0
    for depth, width in enumerate([3, 4, 1, 2], start=1):
        paths = [(*paths[random.integers(len(paths))], int(token)) for token in random.permutation(200)[:width]]
        if depth != 2 or not skips:
            scores = run(tree.scores(tokens, paths))
            worst = max(worst, *(difference(scores, reference(tokens, path), row) for row, path in enumerate(paths)))
    return worst


def check_head(generator, reference, steps=5, pause=70, parents=(-1, 0, -1, 2, 1)):
    """Trees of which a random path is accepted, with a pause midway. Returns the largest difference in a logit."""
    target, drafter, random = (
        sequence_of(generator).target,
        sequence_of(generator).proposer.neural,
        np.random.default_rng(0),
    )

    def draw(count):
        return random.integers(target.limits.vocabulary, size=count).tolist()

    tokens, worst = TokenSequence(draw(9)), 0.0
    for step in range(steps):
        tokens += draw(pause) if step == steps // 2 else []
        run(target.prefill(tokens))
        draft = Draft(draw(len(parents)), parents)
        for node in range(-1, len(parents)) if step % 2 else [len(parents) - 1, -1]:  # also out of order
            path = tuple(draft.tokens[each] for each in path_to(node, parents))
            worst = max(worst, difference(run(drafter.scores(tokens, path)), reference(tokens, path)))
        if drafter.tree:
            worst = max(worst, check_depths(drafter.tree, tokens, reference, random, skips=step % 2 == 0))
        accepted = path_to([len(parents) - 2, -1, len(parents) - 1][step % 3], parents)
        if target.keeps_states and not target.limits.takes_trees:  # which verifies chains
            draft, accepted = Draft.chain([*(draft.tokens[node] for node in accepted), 9]), range(len(accepted))
        run(target.score(tokens, draft))
        target.keep(draft, accepted)
        tokens += [*(draft.tokens[node] for node in accepted), *draw(1)]
    return worst
