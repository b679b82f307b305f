"""A tiny model of each family, with the settings that make it differ from Llama turned on."""

import copy
import functools

import numpy as np
import pytest
import torch
import transformers

from support import TINY, randomize

WINDOW = 9  # shorter than a tree is wide, so that it ends inside one
LONG_CONTEXT = 16384
_LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 500.0,
    "short_factor": np.linspace(1, 2, 6).tolist(),
    "long_factor": np.linspace(1, 30, 6).tolist(),
    "partial_rotary_factor": 0.75,
}
_GEMMA = {
    "num_hidden_layers": 3,
    "head_dim": 32,
    "query_pre_attn_scalar": 20,
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    },
}
_QWEN3_5 = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 24,
    "attention_bias": True,
    "rms_norm_eps": 1e-3,  # or the norm of a head that recalls next to nothing would blow its rounding up
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
    "rope_parameters": {"rope_theta": 100.0, "partial_rotary_factor": 0.25, "mrope_section": [1, 1, 1]},
}
_GEMMA4_UNIFIED = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": WINDOW,
    "head_dim": 24,
    "global_head_dim": 32,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "intermediate_size": 96,
    "final_logit_softcapping": 6.0,
}
_GEMMA4 = _GEMMA4_UNIFIED | {  # all that E2B and the 26B have, at once
    "hidden_size_per_layer_input": 16,
    "vocab_size_per_layer_input": TINY["vocab_size"],
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 40,
}
_GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.1, "residual_multiplier": 0.6, "logits_scaling": 1.5}
GRANITE_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 3, "intermediate_size": 40}
_GRANITE4 = {  # with no experts, as published
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "layer_types": ["full_attention"] * 2,
    "position_embedding_type": "rope",
    "attention_bias": True,
    "shared_intermediate_size": 48,
}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_GROWING_QUERIES = {
    "rope_type": "yarn",
    "rope_theta": 500.0,
    "factor": 16.0,
    "original_max_position_embeddings": 24,
    "llama_4_scaling_beta": 0.3,
}
_SLIDING = {"use_sliding_window": True, "sliding_window": WINDOW}
SETTINGS = {
    "gemma3_text": _GEMMA,
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4_UNIFIED,
    "gpt2": {"n_inner": 160, "scale_attn_by_inverse_layer_idx": True},
    "granite": _GRANITE | {"attention_bias": True, "mlp_bias": True},
    "granitemoe": _GRANITE | GRANITE_EXPERTS,
    "granitemoehybrid": _GRANITE | _GRANITE4,
    "lfm2": {
        "num_hidden_layers": 3,
        "layer_types": ["conv", "full_attention", "conv"],
        "conv_bias": True,
        "block_multiple_of": 32,
    },
    "llama": {"attention_bias": True, "mlp_bias": True},
    "ministral3": {"head_dim": 16, "rope_parameters": _GROWING_QUERIES},
    "mistral": {"sliding_window": WINDOW},
    "olmo2": {"attention_bias": True, "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}},
    "olmo3": {"head_dim": 24, "sliding_window": WINDOW, "layer_types": _GEMMA["layer_types"][:2]}
    | {"rope_parameters": _GEMMA["rope_parameters"]},
    # The original context is the whole one, so that these take the short factors.
    "phi3": {
        "rope_parameters": _LONG_ROPE | {"factor": 4.0},
        "original_max_position_embeddings": 384,
        "sliding_window": WINDOW,
    },
    "qwen2": _SLIDING | {"max_window_layers": 1},
    "qwen3": {"head_dim": 24},  # which the CPU's graph pads
    "qwen3_5_moe_text": _QWEN3_5 | _EXPERTS | {"shared_expert_intermediate_size": 48, "rms_norm_eps": 4e-3},
    "qwen3_5_text": _QWEN3_5,
    "qwen3_moe": _EXPERTS | {"num_hidden_layers": 3, "mlp_only_layers": [1]},
    "qwen3_vl_text": {"head_dim": 24, "rope_parameters": {"rope_theta": 100.0, "mrope_section": [7, 3, 2]}},
    "smollm3": _SLIDING | {"no_rope_layer_interval": 2},
}

# These have another family's blocks, under other names or defaults. CI runs only their cases that `make test` does.
NEAR_COPIES = ["gemma4_unified_text", "granitemoehybrid", "olmo2", "qwen3_vl_text"]
NEWER_KINDS = ["gemma4_text", "lfm2", "qwen3_5_moe_text"]  # between them, every block but attention and the MLP


EACH_KIND = "|".join(["llama", *NEWER_KINDS])  # between them, every kind of block


class Qwen3VLTextForCausalLM(transformers.Qwen3ForCausalLM):
    """transformers has this language model only inside the multimodal one."""

    config_class = transformers.Qwen3VLTextConfig

    def __init__(self, config):
        transformers.Qwen3PreTrainedModel.__init__(self, config)
        self.model = transformers.Qwen3VLTextModel(config)
        self.lm_head = torch.nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()


transformers.AutoModelForCausalLM.register(transformers.Qwen3VLTextConfig, Qwen3VLTextForCausalLM, exist_ok=True)


def family_cases(*cases):
    """Every family with each of the cases. CI has at most the first for all, and the others for `EACH_KIND`."""
    return [
        pytest.param(family, *case, marks=[pytest.mark.exhaustive] * bool(index and family not in EACH_KIND.split("|")))
        for family in SETTINGS
        for index, case in enumerate(cases)
    ]


def tiny_config(family, **changes):
    settings = TINY | {"pad_token_id": None} | SETTINGS.get(family, {}) | changes
    return transformers.AutoConfig.for_model(family, **copy.deepcopy(settings))


def from_config(config, auto=transformers.AutoModelForCausalLM):
    torch.manual_seed(0)
    model = randomize(auto.from_config(config, dtype=torch.float32, attn_implementation="eager").eval())
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # so that some heads remember for hundreds of tokens, and others forget at once
            parameter.data = torch.linspace(-6, 2, len(parameter))
        if ".experts." in name:  # alike, so that a tie which rounding decides otherwise doesn't look like a fault
            parameter.data = parameter.data[0] + 0.1 * parameter.data
        if config.model_type.startswith("gemma4") and name.endswith("q_norm.weight"):  # its scores have no other scale
            parameter.data *= 0.2
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.6, 1.1)
    return model


@functools.cache
def tiny_family(family, ties=True):
    """Without `ties`, a token goes to all experts, so that a narrow type's rounding can't choose others for it."""
    settings = SETTINGS.get(family, {})
    chosen = {} if ties else settings.keys() & {"num_experts_per_tok", "top_k_experts"}
    experts = settings.get("num_experts") or settings.get("num_local_experts")
    return from_config(tiny_config(family, **dict.fromkeys(chosen, experts)))


def with_a_large_cache(family):
    """8 key heads of 128, in groups of 2 where the family has groups, for `LONG_CONTEXT` tokens."""
    sizes = {"hidden_size": 128, "num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
    if family == "gpt2":
        sizes = {"hidden_size": 1024, "num_attention_heads": 8}
    if family == "phi3":
        factors = {name: np.linspace(1, 2, 48).tolist() for name in ("short_factor", "long_factor")}
        sizes |= {"hidden_size": 1024, "num_attention_heads": 8}
        sizes["rope_parameters"] = SETTINGS[family]["rope_parameters"] | factors
    # int4 fuses from two blocks a row.
    widths = ("moe_intermediate_size", "shared_expert_intermediate_size", "hidden_size_per_layer_input")
    widths += ("shared_intermediate_size",)
    sizes |= dict.fromkeys(SETTINGS[family].keys() & widths, 128)
    if family.startswith("gemma4"):
        sizes |= {"global_head_dim": 128, "num_global_key_value_heads": 8, "intermediate_size": 128}
    return from_config(tiny_config(family, max_position_embeddings=LONG_CONTEXT, **sizes))
