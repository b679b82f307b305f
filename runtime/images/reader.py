"""Reading a prompt's images, and putting their rows in the place of the chat template's markers."""

import hashlib
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from ...engines.backend import Floats
from ...engines.bundle.image_sizing import Layout, Size, Sizing, Tiles
from ...engines.bundle.vision import Pixels, Vision
from ...engines.vision.encoder import Encoder
from ...errors import ContextError, TemplateError, importing
from ..text.prompt_limits import Check, PromptLimits
from ..text.tokenizer import Tokenizer
from .parts import GivenImage
from .recent import Recent
from .rows import PromptImages, View

LOW_DETAIL_TOKENS = 128
MOST_PIXELS_IN_ALL = 500_000_000  # of a prompt's images, which take some seconds to decode

_KEPT_FEATURE_BYTES = 256_000_000
_KEPT_PIXEL_BYTES = 64_000_000
_KEPT_DIGESTS = 1024  # images


class _Digested(NamedTuple):
    layout: Layout
    digests: list[bytes]  # of each view's pixels


class _Picture(NamedTuple):
    """An image of a prompt: its layout and digests, and a function that returns the pixels of its views.

    It does not hold those pixels, so a long queue takes no more memory than the images that it was given.
    """

    digested: _Digested
    views: Callable[[], list[Pixels]]


class ImageReader:
    """Decodes a prompt's images and gives them their rows, with caches of recent digests, pixels and features.

    The caches are keyed by scope, since a quicker answer would tell one client what another has sent.
    """

    def __init__(self, vision: Vision, has_axes: bool, tokenizer: Tokenizer, encoder: Encoder) -> None:
        self.framing = vision.framing
        self._vision = vision
        self._has_axes = has_axes
        self._tokenizer = tokenizer
        self._encoder = encoder
        self._digests: Recent[_Digested] = Recent(_KEPT_DIGESTS, lambda _: 1)
        self._pixels: Recent[tuple[Layout, list[Pixels]]] = Recent(
            _KEPT_PIXEL_BYTES, lambda cut: sum(view.nbytes for view in cut[1])
        )
        self._features: Recent[Floats] = Recent(_KEPT_FEATURE_BYTES, lambda features: features.nbytes)

    def place(
        self, ids: Sequence[int], given: Sequence[GivenImage], scope: Hashable, limits: PromptLimits, check: Check
    ) -> tuple[list[int], PromptImages]:
        """Expand each image marker in `ids` into that image's framing tokens and a placeholder for each of its rows.

        `ids` must have one marker for each image in `given`. Returns the new ids, and the prompt's images.
        """
        if (markers := ids.count(self.framing.marker)) != len(given):
            raise TemplateError(
                f"The prompt has {len(given)} image(s), and the model's chat template wrote a place for {markers}. Put "
                "each in a user's message, and spell no image token in the text."
            )
        contents = self._checked_contents(given, len(ids), limits)
        pictures = (self._picture(image, content, scope) for image, content in zip(given, contents, strict=True))
        placed: list[int] = []
        views: list[View] = []
        for token in ids:
            if token == self.framing.marker:
                check()
                views += self._append(placed, next(pictures), scope)
            else:
                placed.append(token)
        return placed, PromptImages(placed, views, self.framing.looked_up, self._has_axes)

    def forget(self) -> None:
        for kept in (self._digests, self._pixels, self._features):
            kept.clear()

    def _checked_contents(self, given: Sequence[GivenImage], tokens: int, limits: PromptLimits) -> list[Any]:
        """Return each image's content, after making every check that needs no decoding.

        `tokens` is the number of tokens in the prompt's text, to which the images' are added to check the context.
        """
        with importing("vision", "Reading images needs Pillow"):
            from .decoding import checked_size
        contents = []
        pixels = 0
        for image in given:
            contents.append(image.content())
            size = checked_size(contents[-1], image.name)
            tokens += sum(math.prod(self._grid(view)) for view in self._sizing(image).layout(*size).views)
            pixels += math.prod(size)
            if limits.bounds_tokens and tokens > limits.context:
                raise limits.too_long(tokens, "at least ", 'Send fewer images, or give some `"detail": "low"`.')
            if pixels > MOST_PIXELS_IN_ALL:
                raise ContextError(
                    f"The prompt's images have more than {MOST_PIXELS_IN_ALL // 10**6} million pixels together, which "
                    "is the limit. Scale them down, or send fewer.",
                    context=limits.context,
                )
        return contents

    def _picture(self, image: GivenImage, content: Any, scope: Hashable) -> _Picture:
        from .decoding import upright, views_of

        name, sizing = image.name, self._sizing(image)
        if isinstance(content, bytes):
            key: Hashable = scope, sizing, _digest(content)
        else:  # a copy, since the caller may change its own
            content = upright(content, name)
            key = scope, sizing, content.size, _digest(content.tobytes())

        def cut() -> tuple[Layout, list[Pixels]]:
            decoded = upright(content, name) if isinstance(content, bytes) else content
            layout = sizing.layout(*decoded.size)
            return layout, views_of(decoded, layout, self._vision.resample)

        def digest() -> _Digested:
            layout, views = self._pixels.get(key, cut)
            return _Digested(layout, [_digest(repr(view.shape).encode() + view.tobytes()) for view in views])

        return _Picture(self._digests.get(key, digest), lambda: self._pixels.get(key, cut)[1])

    def _append(self, ids: list[int], picture: _Picture, scope: Hashable) -> Iterator[View]:
        layout, digests = picture.digested
        placeholder = self.framing.placeholder
        number = 0
        for token in self._tokenizer.encode(self._framed(layout), add_special_tokens=False):
            if token != placeholder:
                ids.append(token)
                continue
            across, down = self._grid(layout.views[number])
            encode = partial(self._encode, picture, number)
            features = partial(self._features.get, (scope, digests[number]), encode)
            yield View(range(len(ids), len(ids) + across * down), across, digests[number], features)
            ids += [token] * (across * down)
            number += 1

    def _framed(self, layout: Layout) -> str:
        """The text that stands for an image, with one placeholder for each view."""
        placeholder = self._tokenizer.spell([self.framing.placeholder])
        text = ""
        if layout.tile and isinstance(tiles := self._vision.sizing, Tiles):
            across, down = layout.tile_grid
            for row in range(1, down + 1):
                for column in range(1, across + 1):
                    text += tiles.before_tile.replace("{row}", str(row)).replace("{column}", str(column)) + placeholder
                text += tiles.after_row
            text += tiles.after_tiles
        return text + self.framing.opening + placeholder + self.framing.closing

    def _encode(self, picture: _Picture, number: int) -> Floats:
        return self._encoder.encode(picture.views()[number])

    def _sizing(self, image: GivenImage) -> Sizing:
        sizing = self._vision.sizing
        return sizing.within(LOW_DETAIL_TOKENS) if image.is_low_detail else sizing

    def _grid(self, view: Size) -> Size:
        """Return how many tokens a view of this size has across and down."""
        return view[0] // self._vision.sizing.cell, view[1] // self._vision.sizing.cell


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()
