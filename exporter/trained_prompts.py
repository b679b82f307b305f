"""The record of which prompts a drafter was distilled on, by which `tune` avoids scoring it on those."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from ..runtime.text.questions import Question

FILE = "trained_prompts.txt"  # in the drafter's folder: a fingerprint a line


def fingerprint(question: Question) -> str:
    """Returns a short hash of a prompt's words, which is the same whether it was given as text or as messages.

    The hash holds none of the words.
    """
    content = question.content
    said = [content] if isinstance(content, str) else [m.get("content") for m in content if m.get("role") == "user"]
    words = " ".join(map(str, said)).split()
    return hashlib.sha256(" ".join(words).encode(errors="replace")).hexdigest()[:8]


def encode(questions: Iterable[Question]) -> bytes:
    return "".join(f"{each}\n" for each in sorted(set(map(fingerprint, questions)))).encode()


def read(drafter: str) -> set[str]:
    """Returns the fingerprints of the prompts that a drafter was trained on.

    The set is empty for a drafter with no record, such as one on the Hub or from an earlier release.
    """
    path = Path(drafter, FILE)
    return set(path.read_text("utf-8-sig", errors="replace").split()) if path.is_file() else set()
