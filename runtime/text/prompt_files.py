"""Reading prompts as editors save them: in UTF-8 or UTF-16, with any line ending and blank margin."""

import codecs
import io
import re
from collections.abc import Iterator, Sequence

import msgspec

from ...errors import ForedraftError

_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)  # as Notepad and PowerShell write it
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # undecodable bytes, or the zeros of a wider encoding
_TRAILING_COMMA = re.compile(r"trailing comma .*\(byte (\d+)\)")  # as msgspec words it


def read_lines(file: io.BufferedReader, source: str) -> Iterator[str]:
    """Yield a file's lines without their endings, each as soon as it has arrived. `source` names it in errors."""
    encoding = "utf-16" if file.peek().startswith(_UTF16_MARKS) else "utf-8-sig"
    text = io.TextIOWrapper(file, encoding, errors="surrogateescape")
    number = 1
    try:
        for line in text:
            if _NOT_TEXT.search(line):
                raise UnicodeError
            yield line.removesuffix("\n")
            number += 1
    except UnicodeError:
        raise ForedraftError(
            f"Line {number} of {source} is not in UTF-8, nor in UTF-16 with a byte order mark. Save it as UTF-8."
        ) from None


def read_prompt(file: io.BufferedReader, source: str) -> str:
    """Read a file's whole text, without the blank lines at its start and end."""
    lines = list(read_lines(file, source))
    filled = [index for index, line in enumerate(lines) if line.strip()]
    return "\n".join(lines[filled[0] : filled[-1] + 1]) if filled else ""


def check_no_trailing_comma(lines: Sequence[str], source: str) -> None:
    """Raises ForedraftError for a file that is valid JSON up to a comma that ends an array or an object."""
    text = "\n".join(lines).encode()
    if not text.rstrip().endswith((b"]", b"}")):
        return
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError) as error:
        if found := _TRAILING_COMMA.search(str(error)):
            number = text.count(b"\n", 0, text.rindex(b",", 0, int(found[1]))) + 1
            raise ForedraftError(
                f"Line {number} of {source} has a trailing comma, and JSON allows none before `]` or `}}`. Delete it."
            ) from None
