"""Telling a chat's commands from its messages."""

import re
from difflib import get_close_matches
from typing import NamedTuple

from ...errors import ForedraftError

_COMMANDS = {
    "/image": "Add a picture to your next message, as in /image photo.jpg",
    "/clear": "Start over",
    "/help": "Show this list",
    "/exit": "Leave",
}
# The shape of a command. A path such as /etc/hosts doesn't match it.
_SHAPE = re.compile(r"(/(?:[A-Za-z]+|\?))(?:\s+(.*))?", re.DOTALL)
_PICTURE = re.compile(r"\.(png|jpe?g|webp|gif|bmp|tiff?|avif|heic)['\"]?$", re.IGNORECASE)
_NOT_SENT = "To send it to the model, put it in quotes."


class Command(NamedTuple):
    name: str
    file: str = ""  # the argument of /image


def parse(text: str) -> Command | None:
    """Returns the command in `text`, or None if it is a message to the model.

    Raises ForedraftError for what is surely a mistyped command.
    """
    if not (found := _SHAPE.fullmatch(text.strip())):
        return None
    name, rest = found[1], found[2] or ""
    if name == "/image":
        # A terminal quotes the name of a file that is dropped on it, or escapes its spaces.
        if not (file := rest.strip("'\"").replace("\\ ", " ")):
            raise ForedraftError("/image needs a file, as in `/image photo.jpg`.")
        return Command(name, file)
    if name in _COMMANDS:
        if rest:
            raise ForedraftError(f"{name} stands alone on its line. {_NOT_SENT}")
        return Command(name)
    meant = get_close_matches(name.lower(), _COMMANDS, n=1, cutoff=0.65)
    if rest and not (meant == ["/image"] and _PICTURE.search(rest)):  # a sentence, such as "/tmp is full"
        return None
    hint = f"Did you mean {meant[0]}?" if meant else "/help lists them."
    raise ForedraftError(f"{name} is not a command. {hint} {_NOT_SENT}")


def described(takes_images: bool) -> dict[str, str]:
    """Returns each command's description, leaving out /image if the model takes no images."""
    return {name: meaning for name, meaning in _COMMANDS.items() if takes_images or name != "/image"}
