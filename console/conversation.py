"""Asking a model in the terminal: the messages of `run`, and the loop of `chat`."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import ForedraftError
from ..runtime.generator import Generator
from ..runtime.images.parts import read_image_file
from ..runtime.text.prompt_files import read_lines
from . import terminal

Message = dict[str, Any]


def question(text: str, images: Sequence[bytes] = ()) -> Message:
    """With its images first, as models were trained."""
    parts = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": text}]
    return {"role": "user", "content": parts if images else text}


def hold(generator: Generator, opening: Sequence[Message], options: Mapping[str, Any]) -> bool:
    """Until the user leaves. Returns whether any line ended in an error."""
    # A model or an option that can never answer is refused now, not after each message.
    generator.generate([*opening, question("Hi")], **{**options, "max_tokens": 0, "min_tokens": 0})
    attaching = "/image FILE adds a picture to your next message, " * generator.takes_images
    terminal.note(f"{attaching}/clear starts over, Ctrl-C stops an answer, and /exit or Ctrl-D leaves.")
    messages = [*opening]
    images: list[bytes] = []  # for the next message
    failed = False
    lines = terminal.typed_lines() if sys.stdin.isatty() else read_lines(terminal.piped_input(), "standard input")
    for line in map(str.strip, lines):
        command, _, argument = line.partition(" ")
        try:
            if line == "/exit":
                break
            if line == "/clear":
                messages, images = [*opening], []
            elif command == "/image":
                images.append(_checked_image(generator, argument))
                terminal.note(f"[{len(images)} image(s) will go with your next message]")
            elif line:
                asked, images = [*messages, question(line, images)], []
                answer = terminal.print_stream(generator.stream(asked, **options))
                messages = [*asked, {"role": "assistant", "content": answer}]
        except KeyboardInterrupt:
            terminal.note("[stopped, and left out of the conversation]")
        except ForedraftError as error:
            terminal.note(f"Error: {error} The conversation is as it was; /clear empties it.")
            failed = True
    return failed


def _checked_image(generator: Generator, typed: str) -> bytes:
    """A terminal quotes the name of a file that is dropped on it, or escapes its spaces."""
    if not (name := typed.strip().strip("'\"").replace("\\ ", " ")):
        raise ForedraftError("/image needs a file, as in `/image photo.jpg`.")
    image = read_image_file(name)
    generator.tokenize([question("", [image])])
    return image
