"""Reading prompts however an editor saved them: any Unicode encoding, line ending and blank margin."""

import codecs
import io
import re
from collections.abc import Iterator

from ...errors import ForedraftError

_BYTE_ORDER_MARKS = (  # UTF-32's little-endian mark starts with UTF-16's, so it comes first
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # where undecodable bytes were


def read_lines(file: io.BufferedReader, source: str) -> Iterator[str]:
    """Lines without their endings, each as soon as it has arrived."""
    text = io.TextIOWrapper(file, _encoding_of(file.peek()), errors="surrogateescape")
    number = 1
    try:
        for line in text:
            if _NOT_TEXT.search(line):
                raise UnicodeError
            yield line.removesuffix("\n")
            number += 1
    except UnicodeError:
        raise ForedraftError(f"Line {number} of {source} is not Unicode text. Save it as UTF-8.") from None


def read_prompt(file: io.BufferedReader, source: str) -> str:
    """The whole text, less the blank lines around it."""
    lines = list(read_lines(file, source))
    filled = [index for index, line in enumerate(lines) if line.strip()]
    return "\n".join(lines[filled[0] : filled[-1] + 1]) if filled else ""


def _encoding_of(start: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if start.startswith(mark):
            return encoding
    # UTF-16 with no mark has a zero in one half of many byte pairs. A stray NUL in UTF-8 doesn't make it that.
    for encoding, high_bytes in (("utf-16-le", start[1::2]), ("utf-16-be", start[0::2])):
        if high_bytes.count(0) > len(high_bytes) / 3:
            return encoding
    return "utf-8-sig"
