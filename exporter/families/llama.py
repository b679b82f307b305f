"""Llama, and the models that share its `model_type`, such as SmolLM2 and TinyLlama."""

from .decoder import ATTENTION_PROJECTIONS, Decoder, DecoderConfig


class LlamaConfig(DecoderConfig, frozen=True):
    attention_bias: bool = False
    mlp_bias: bool = False

    def has_bias(self, projection: str) -> bool:
        return self.attention_bias if projection in ATTENTION_PROJECTIONS else self.mlp_bias


class Llama(Decoder[LlamaConfig]):
    config_type = LlamaConfig
