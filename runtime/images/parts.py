"""Finding the images among a chat's content parts, and reading their bytes."""

import base64
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import ContextError, ForedraftError
from ..text.chat_template import IMAGE_PART, as_token, is_image_part

MOST_IMAGES = 64  # in a prompt
MOST_BYTES = 128_000_000  # of an image's file

_HOW_TO_INLINE = "Give the image itself, as a `data:image/jpeg;base64,...` URL."


class GivenImage(NamedTuple):
    name: str  # for errors, such as "Image 2"
    source: object  # a URL, a path, bytes or a Pillow image
    is_url: bool
    is_low_detail: bool

    def content(self) -> Any:
        """Return the bytes of the image's file. Any other object, such as a Pillow image, is returned as it is."""
        source = self.source
        if isinstance(source, str) and source[:5].lower() == "data:":
            return self._from_data_url(source)
        if self.is_url or (isinstance(source, str) and source.startswith(("http://", "https://"))):
            raise ForedraftError(f"{self.name} has no `data:` URL, and no other is fetched. {_HOW_TO_INLINE}")
        if isinstance(source, str | os.PathLike):
            return read_image_file(source)
        if isinstance(source, bytes | bytearray | memoryview):
            _check_bytes(len(source), self.name.lower())
            return bytes(source)
        return source

    def _from_data_url(self, url: str) -> bytes:
        _check_bytes(len(url) * 3 // 4, self.name.lower())
        header, _, payload = url.partition(",")
        try:
            if not header.lower().endswith(";base64"):
                raise ValueError
            return base64.b64decode(payload)
        except ValueError:
            raise ForedraftError(f"{self.name} is cut short, or is not in base64. {_HOW_TO_INLINE}") from None


def read_image_file(path: str | os.PathLike[str]) -> bytes:
    name = f"the image {str(path)[:200]}"
    try:
        with Path(os.path.expanduser(path)).open("rb") as file:  # noqa: PTH111  (Path's may raise)
            _check_bytes(os.fstat(file.fileno()).st_size, name)
            content = file.read(MOST_BYTES + 1)  # a pipe or a device has no size
    except (OSError, ValueError) as error:
        raise ForedraftError(f"Cannot read {name}: {getattr(error, 'strerror', error)}. Check the path.") from None
    _check_bytes(len(content), name)
    return content


def _check_bytes(count: int, name: str) -> None:
    if count > MOST_BYTES:
        raise ForedraftError(f"An image may have {MOST_BYTES // 10**6} MB, and {name} has more. Scale it down.")


def take_images(messages: Sequence[Any], margin: str, context: int) -> tuple[list[Any], list[GivenImage]]:
    """Take the images out of a chat's messages.

    Returns the messages, with each image replaced by the part that templates expect, and the images in order. `margin`
    goes on both sides of each image: see `Framing`.
    """
    images: list[GivenImage] = []
    around = [{"type": "text", "text": as_token(margin)}] if margin else []

    def for_template(part: Any) -> list[Any]:
        if not is_image_part(part):
            return [part]
        if len(images) == MOST_IMAGES:
            message = f"The prompt has more than {MOST_IMAGES} images, which is the limit. Send fewer."
            raise ContextError(message, context=context)
        images.append(_given(part, f"Image {len(images) + 1}"))
        return [*around, IMAGE_PART, *around]

    def without_images(message: Any) -> Any:
        if not (isinstance(message, Mapping) and isinstance(content := message.get("content"), list)):
            return message
        return {**message, "content": [each for part in content for each in for_template(part)]}

    return [*map(without_images, messages)], images


def _given(part: Mapping[str, Any], name: str) -> GivenImage:
    is_url = part["type"] == "image_url"
    given = part.get(part["type"])
    source, detail = given, part.get("detail")
    if is_url and isinstance(given, Mapping):
        source, detail = given.get("url"), given.get("detail")
    if source is None:
        expected = '{"url": "data:..."}' if is_url else "a path, bytes or a Pillow image"
        raise ForedraftError(f"{name} is missing from its part. Give its `{part['type']}` as {expected}.")
    return GivenImage(name, source, is_url, detail == "low")
