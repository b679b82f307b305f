"""Gemma 4: an encoder like its language model, with axial RoPE, on an image that keeps its shape."""

from dataclasses import replace
from typing import Literal

import msgspec
import numpy as np

from ...engines.bundle.geometry import ImageGeometry
from ...engines.bundle.image_sizing import Fill
from ...engines.bundle.vision import Framing
from ..checkpoint.weights import Tensors
from ..errors import UnsupportedError
from ..families.loading import Epsilon, Size, Weights
from ..graph.writer import Value
from ..layers.attention import Attention
from ..layers.basic import Array, Norm
from .encoder import Encoder
from .family import AxialRope, ByColour, Processing, Token, VisionFamily, VisionSource

_TRAINED_TOKENS = (70, 140, 280, 560, 1120)


class _Tokens(msgspec.Struct):
    boi_token_id: Token = 255999
    eoi_token_id: Token = 258882
    image_token_id: Token = 258880


class _Text(msgspec.Struct):
    pad_token_id: Token | None = 0
    use_bidirectional_attention: str | None = None


class _Processing(Processing, frozen=True):
    do_normalize: bool = False
    image_mean: ByColour = 0.0
    image_std: ByColour = 1.0
    patch_size: Size = 16
    pooling_kernel_size: Size = 3
    max_soft_tokens: Size = 280


class Gemma4Images(VisionFamily):
    """The handling of images that Gemma 4's models with an encoder share with the 12B, which has none."""

    def __init__(self, source: VisionSource, cell: int, attends_by_default: str | None = None) -> None:
        super().__init__(source)
        tokens = msgspec.convert(source.config, _Tokens)
        text = msgspec.convert({"use_bidirectional_attention": attends_by_default} | source.text_config, _Text)
        self.processing = processing = msgspec.convert(source.processing, _Processing)
        if processing.patch_size * processing.pooling_kernel_size != cell:
            raise UnsupportedError("its processor's patches don't fit its encoder")
        self.sizing = Fill(cell, processing.max_soft_tokens, _TRAINED_TOKENS)
        opening, closing = map(source.spelling, (tokens.boi_token_id, tokens.eoi_token_id))
        self.framing = Framing(tokens.image_token_id, tokens.image_token_id, text.pad_token_id or 0, opening, closing)
        self._is_bidirectional = text.use_bidirectional_attention == "vision"

    @property
    def geometry(self) -> ImageGeometry:
        return ImageGeometry(self.text_width, most_together=self.sizing.most_view_tokens * self._is_bidirectional)

    def attention(self, block: Attention) -> Attention:
        return replace(block, whole_images=self._is_bidirectional and block.sliding)

    def with_positions(self, encoder: Encoder, x: Value, by_column: Array, by_row: Array) -> Value:
        """Adds the embeddings of each patch's column and row to `x`.

        A view is at its longest with all its tokens in one line, so the entries of each table beyond that are left out.
        """
        most = max(self.sizing.most_view_tokens, 3) * self.sizing.cell // self.patch
        x = encoder.add(x, encoder.look_up(encoder.table(by_column[:most]), encoder.places([1])))
        return encoder.add(x, encoder.look_up(encoder.table(by_row[:most]), encoder.places([0])))

    def projected(self, encoder: Encoder, x: Value, tensors: Tensors, width: int, epsilon: float) -> Value:
        names = (f"embed_vision.{part}embedding_projection" for part in ("multimodal_embedder.", ""))
        found = [tensors.prefix_of(f"{name}.weight", "model.") + name for name in names]
        name = found[0] if f"{found[0]}.weight" in tensors else found[1]
        x = encoder.norm(x, Norm(np.ones(width), epsilon))
        return encoder.linear(x, tensors.linear(name, self.text_width, width), is_delicate=True)


class _Config(msgspec.Struct):
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Size = 16
    num_attention_heads: Size = 12
    num_key_value_heads: Size = 12
    head_dim: Size = 64
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    rms_norm_eps: Epsilon = 1e-6
    rope_parameters: AxialRope | None = None
    pooling_kernel_size: Size = 3
    patch_size: Size = 16
    position_embedding_size: Size = 10240
    use_clipped_linears: bool = False
    standardize: bool = False


class Gemma4Vision(Gemma4Images):
    mark = "patch_embedder.position_embedding_table"

    def __init__(self, source: VisionSource) -> None:
        self._config = config = msgspec.convert(source.config["vision_config"], _Config)
        self.patch = config.patch_size
        super().__init__(source, config.patch_size * config.pooling_kernel_size)
        if config.num_key_value_heads != config.num_attention_heads or config.head_dim % 4:
            raise UnsupportedError(
                "an encoder with grouped queries, or heads that 4 doesn't divide, is not implemented"
            )

    def build(self, encoder: Encoder, tensors: Tensors) -> Value:
        config = self._config
        width = config.hidden_size
        model = self.weights(tensors)
        x = encoder.affine(self.processing.normalized(encoder), 2, -1)
        x = encoder.linear(x, model.linear("patch_embedder.input_proj", width, 3 * self.patch**2), is_delicate=True)
        x = self.with_positions(encoder, x, *model.read(self.mark, 2, config.position_embedding_size, width))
        theta = (config.rope_parameters or AxialRope()).rope_theta or 100.0
        rotation = encoder.rotation((1, 0), config.head_dim, theta)
        for number in range(config.num_hidden_layers):
            encoder.graph.scope = f"layer.{number}"
            x = self._layer(encoder, x, model.under(f"encoder.layers.{number}"), rotation)
        x = encoder.affine(encoder.mean_of_cells(x, config.pooling_kernel_size**2, width), width**0.5)
        if config.standardize:
            bias, scale = (model.read(name, width).astype(np.float32) for name in ("std_bias", "std_scale"))
            x = encoder.affine(x, scale, -bias * scale)
        tensors.refuse_unread(model.prefix)
        return self.projected(encoder, x, tensors, width, config.rms_norm_eps)

    def _layer(self, encoder: Encoder, x: Value, weights: Weights, rotation: list[Value]) -> Value:
        config = self._config
        width, inner = config.hidden_size, config.intermediate_size

        def norm(x: Value, place: str) -> Value:
            return encoder.norm(x, Norm(weights.read(f"{place}_layernorm.weight", width), config.rms_norm_eps))

        attended = self._attention(encoder, norm(x, "input"), weights.under("self_attn"), rotation)
        x = encoder.add(x, norm(attended, "post_attention"))
        normed = norm(x, "pre_feedforward")
        gate, up = (self._linear(encoder, normed, weights.under(f"mlp.{n}_proj"), inner, width) for n in ("gate", "up"))
        hidden = encoder.graph.op("Mul", encoder.gelu(gate), up)
        fed = self._linear(encoder, hidden, weights.under("mlp.down_proj"), width, inner)
        return encoder.add(x, norm(fed, "post_feedforward"))

    def _attention(self, encoder: Encoder, x: Value, weights: Weights, rotation: list[Value]) -> Value:
        """Writes an encoder layer's attention, with axial RoPE.

        In the checkpoint, each half of a head has its own rotary pairs. The two middle quarters are swapped here, to
        pair the channels as `Rope` does.
        """
        config = self._config
        heads, size, width = config.num_attention_heads, config.head_dim, config.hidden_size
        paired = np.arange(heads * size).reshape(heads, 2, 2, -1).swapaxes(1, 2).reshape(-1)

        def projection(name: str) -> Value:
            turns = name != "v"
            part = self._linear(
                encoder, x, weights.under(f"{name}_proj"), heads * size, width, paired if turns else None
            )
            scales = weights.read(f"{name}_norm.weight", size)[paired[:size]] if turns else np.ones(size)
            part = encoder.norm(encoder.reshape(part, heads, size), Norm(scales, config.rms_norm_eps))
            return encoder.rotate(part, rotation, heads, size) if turns else encoder.reshape(part, heads * size)

        attended = encoder.attend(projection("q"), projection("k"), projection("v"), heads, size, 1.0)
        return self._linear(encoder, attended, weights.under("o_proj"), width, heads * size)

    def _linear(
        self, encoder: Encoder, x: Value, weights: Weights, outputs: int, inputs: int, order: Array | None = None
    ) -> Value:
        def clipped(x: Value, side: str) -> Value:
            if not self._config.use_clipped_linears:
                return x
            return encoder.clip(x, *(weights.tensors.bound(f"{weights.prefix}{side}_{end}") for end in ("min", "max")))

        linear = weights.linear("linear", outputs, inputs)
        x = encoder.linear(clipped(x, "input"), linear if order is None else linear.rows(order), may_be_huge=True)
        return clipped(x, "output")
