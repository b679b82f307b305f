"""What each family's vision describes: how images are prepared, its encoder, and what changes in the language model."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import msgspec
import numpy as np

from ...engines.bundle.geometry import ImageGeometry
from ...engines.bundle.image_sizing import Sizing
from ...engines.bundle.vision import Framing
from ...runtime.text.tokenizer import Tokenizer
from ..checkpoint.weights import Tensors
from ..errors import UnsupportedError
from ..families.loading import Weights
from ..graph.dialect import Net, Stream
from ..graph.writer import Value
from ..layers.attention import Attention
from ..layers.basic import Array, Embedding, Linear, Norm, Shape
from ..layers.layer import Layer
from .encoder import Encoder

LANCZOS, BILINEAR, BICUBIC = 1, 2, 3  # as Pillow numbers them

Token = Annotated[int, msgspec.Meta(ge=0)]
ByColour = tuple[float, float, float] | float


class Processing(msgspec.Struct, frozen=True):
    """The settings of transformers' image processor. A family's subclass has that one's defaults."""

    resample: Annotated[int, msgspec.Meta(ge=0, le=5)] = BICUBIC
    do_resize: Literal[True] = True
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    do_normalize: bool = True
    image_mean: ByColour = 0.5
    image_std: ByColour = 0.5

    def __post_init__(self) -> None:
        if np.min(self.image_std) <= 0:
            raise ValueError("`image_std` must be above 0")

    def normalized(self, encoder: Encoder) -> Value:
        """The encoder's patches, as the processor would give them."""
        mean, spread = (self.image_mean, self.image_std) if self.do_normalize else (0.0, 1.0)
        factor = self.rescale_factor if self.do_rescale else 1
        return encoder.patches(factor / np.array(spread), -np.array(mean) / spread)


class AxialRope(msgspec.Struct, frozen=True):
    """An encoder's `rope_parameters`. Earlier configs call the same kind `default`."""

    rope_type: Literal["axial", "default"] = "axial"
    rope_theta: Annotated[float, msgspec.Meta(gt=1)] | None = None


class VisionSource(NamedTuple):
    """What a checkpoint says of its vision, without its weights."""

    config: dict[str, Any]  # the whole checkpoint's
    text_config: dict[str, Any]
    processing: dict[str, Any]
    shape: Shape  # of the language model
    tokenizer: Tokenizer

    def spelling(self, token: int) -> str:
        """Returns the text of a token that frames an image. Raises UnsupportedError if the model lacks that token."""
        text = self.tokenizer.spell([token])
        if token >= self.shape.vocabulary or self.tokenizer.encode(text, add_special_tokens=False) != [token]:
            raise UnsupportedError(f"its tokenizer or its vocabulary lacks the token {token}, which images need")
        return text


class VisionFamily(ABC):
    """One family's support for images: how they are prepared, its encoder, and what changes in the language model.

    A constructor raises `msgspec.ValidationError` for a malformed config, and `UnsupportedError` for a setting that it
    doesn't implement.
    """

    mark: ClassVar[str]  # the end of one encoder tensor's name, by which the encoder's weights are found

    patch: int
    sizing: Sizing
    framing: Framing
    processing: Processing

    def __init__(self, source: VisionSource) -> None:
        self.text_width = source.shape.width

    @property
    def geometry(self) -> ImageGeometry:
        return ImageGeometry(self.text_width)

    @abstractmethod
    def build(self, encoder: Encoder, tensors: Tensors) -> Value:
        """Returns the features of a view: [1, tokens, the geometry's width]."""

    def attention(self, block: Attention) -> Attention:
        """Returns an attention block of the language model, with any change that images need."""
        return block

    def weights(self, tensors: Tensors) -> Weights:
        """Returns the encoder's weights: the tensors that have the same prefix as the one whose name ends in `mark`."""
        return Weights(tensors, tensors.prefix_of(self.mark, usual=""))


@dataclass
class WithImages:
    """A `Net` that wraps another and makes a language family's layers take images, with no change to that family."""

    inner: Net
    vision: VisionFamily

    @property
    def context(self) -> int:
        return self.inner.context

    def begin(self, embedding: Embedding, norm: Norm | None) -> Stream:
        return self.inner.begin(embedding, norm)

    def layer(self, stream: Stream, layer: Layer) -> Stream:
        if isinstance(layer.mixer, Attention):
            layer = replace(layer, mixer=self.vision.attention(layer.mixer))
        further_parts = self.vision.geometry.width // self.vision.text_width - 1
        return self.inner.layer(stream, replace(layer, adds_image=layer.index < further_parts))

    def lm_head(self, x: Value, linear: Linear, common: Array | None = None) -> None:
        self.inner.lm_head(x, linear, common)


def layer_norm(weights: Weights, name: str, size: int, epsilon: float) -> Norm:
    return Norm(weights.read(f"{name}.weight", size), epsilon, weights.read(f"{name}.bias", size))


def head_size_of(width: int, heads: int) -> int:
    if width % heads:
        raise msgspec.ValidationError(f"its encoder's width of {width} can't be divided among {heads} heads")
    return width // heads
