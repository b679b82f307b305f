"""The loop of `chat`: read a message or a command, and carry it out."""

import re
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

from ...errors import ForedraftError
from ...runtime.generator import Generator
from .. import terminal
from . import commands
from .conversation import Conversation, Message
from .reading import open_source

_BLANK_LINES = re.compile(r"\A\s*\n")


def hold(generator: Generator, opening: Sequence[Message], options: Mapping[str, Any]) -> bool:
    """Runs a chat until the user leaves. Returns whether any message or command ended in an error."""
    conversation = Conversation(generator, opening, options)
    source = open_source()
    attaching = "/image FILE adds a picture to your next message, " * generator.takes_images
    terminal.note(f"{attaching}/help lists the commands, Ctrl-C stops an answer, and /exit or Ctrl-D leaves.")
    failed = False
    with closing(source.messages) as messages:
        for text in filter(str.strip, messages):
            try:
                match commands.parse(text):
                    case None:
                        conversation.ask(_BLANK_LINES.sub("", text).rstrip())  # pasted code keeps its indentation
                    case ("/image", file):
                        conversation.attach(file)
                    case ("/clear", _):
                        conversation.clear()
                    case ("/help", _):
                        _print_help({**commands.described(generator.takes_images), **source.keys})
                    case ("/exit", _):
                        break
            except KeyboardInterrupt:
                terminal.note("[stopped, and left out of the conversation]")
            except ForedraftError as error:
                terminal.note(f"Error: {error} The conversation is as it was.")
                failed = True
    return failed


def _print_help(meanings: Mapping[str, str]) -> None:
    width = max(map(len, meanings))
    for name, meaning in meanings.items():
        terminal.note(f"{name:<{width}}  {meaning}")
