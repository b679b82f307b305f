"""What has been said in a chat, and keeping that within the model's context."""

from collections.abc import Mapping, Sequence
from typing import Any

from ...errors import ForedraftError
from ...runtime.generator import Generator, pipeline_of
from ...runtime.images.parts import MOST_IMAGES, read_image_file
from ...runtime.text.truncation import truncated
from .. import terminal
from ..prefill import with_prefill_progress

Message = dict[str, Any]


def question(text: str, images: Sequence[bytes] = ()) -> Message:
    """Returns a user message. Its images come before its text, as models were trained."""
    parts = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": text}]
    return {"role": "user", "content": parts if images else text}


class Conversation:
    """The messages of a chat so far. A message whose answer fails or is stopped leaves them as they were."""

    def __init__(self, generator: Generator, opening: Sequence[Message], options: Mapping[str, Any]) -> None:
        # A model or an option that can never answer is refused now, not after each message.
        generator.generate([*opening, question("Hi")], **{**options, "max_tokens": 0, "min_tokens": 0})
        self._generator = generator
        self._opening = opening
        self._options = options
        self.clear()

    def clear(self) -> None:
        self._messages = [*self._opening]
        self._images: list[bytes] = []  # for the next message

    def attach(self, file: str) -> None:
        """Adds an image to the next message."""
        if len(self._images) == MOST_IMAGES:
            raise ForedraftError(f"A message may have {MOST_IMAGES} images. Send these first.")
        image = read_image_file(file)
        self._generator.tokenize([question("", [image])])
        self._images.append(image)
        terminal.note(f"[{len(self._images)} image(s) will go with your next message]")

    def ask(self, text: str) -> None:
        """Sends a message, prints the answer, and adds both to the conversation. Old turns are dropped to fit."""
        generator = self._generator
        whole, self._images = [*self._messages, question(text, self._images)], []
        kept = truncated(whole, self._count, generator.context, self._options.get("max_tokens"))
        chunks = generator.stream(kept, **self._options)
        if turns := (len(whole) - len(kept)) // 2:
            terminal.note(f"[the context is full: dropped the oldest {f'{turns} turns' if turns > 1 else 'turn'}]")
        answer = terminal.print_stream(with_prefill_progress(pipeline_of(generator), chunks), generator.context)
        self._messages = [*kept, {"role": "assistant", "content": answer}]

    def _count(self, messages: list[Message]) -> int:
        return len(self._generator.tokenize(messages, **self._options))
