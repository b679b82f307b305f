"""The text that a model is run on as it is exported."""

from importlib.resources import files

from ...errors import ForedraftError
from ...runtime.text.chat_template import Chat
from ..checkpoint.tokenizer_files import TextFiles

_LONGEST = 160  # tokens of one conversation


def conversations() -> list[list[str]]:
    """The turns of each conversation in calibration.txt, where `====` ends a conversation and `--` a turn."""
    text = files(__package__).joinpath("calibration.txt").read_text("utf-8")
    return [conversation.split("\n--\n") for conversation in text.split("\n====\n")]


def calibration_tokens(text: TextFiles, vocabulary: int, context: int) -> list[list[int]]:
    """Returns the tokens of each calibration conversation, in the model's chat template if it has a usable one."""
    template = text.template
    sequences = []
    for turns in conversations():
        messages = [{"role": ("user", "assistant")[index % 2], "content": turn} for index, turn in enumerate(turns)]
        try:
            ids = text.tokenizer.encode(template.render(Chat(messages)), add_special_tokens=False)
        except ForedraftError:  # there is no template, or it wants something else
            ids = text.tokenizer.encode("\n\n".join(turns), add_special_tokens=True)
        sequences.append([token for token in ids if token < vocabulary][: min(_LONGEST, context)])
    return [ids or [0] for ids in sequences]


def sample_tokens(text: TextFiles, vocabulary: int, length: int) -> list[int]:
    """Returns up to `length` tokens of the calibration conversations, joined as one plain text.

    No chat template is used, since its boilerplate is so predictable that it would hide errors.
    """
    prose = "\n\n".join(turn for turns in conversations() for turn in turns)
    ids = [token for token in text.tokenizer.encode(prose, add_special_tokens=True) if token < vocabulary]
    return ids[:length] or [0]
