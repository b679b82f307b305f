"""The manual's pages and their fenced blocks, and which test runs each. tests/README.md gives the rules."""

import ast
import functools
import re
import shlex
from typing import NamedTuple

from support import CHECKOUT

DOCS = CHECKOUT / "docs"
WALK_THROUGHS = [CHECKOUT / "README.md", DOCS / "exporting.md", DOCS / "embedding.md", DOCS / "deployment.md"]
PAGES = [CHECKOUT / "README.md", CHECKOUT / "CHANGELOG.md", *sorted(DOCS.glob("*.md"))]
BESIDE_THE_CODE = sorted(
    page
    for folder in CHECKOUT.glob("[a-z]*/")
    if folder.name not in ("build", "dist") and not (folder / "pyvenv.cfg").exists()
    for page in folder.rglob("README.md")
)

_OPENING_FENCE = re.compile(r"(\s*)(`{3,}|~{3,})\s*(\w*)")
_NEEDS_A_GPU = re.compile(r"# Needs .*\bGPU\b")


class Block(NamedTuple):
    heading: str  # of the second-level section that it is in
    language: str
    text: str
    is_output: bool  # it is marked as something that a command prints

    @property
    def needs_gpu(self):
        return bool(_NEEDS_A_GPU.match(self.text))

    @property
    def commands(self):
        """The lines of an `sh` block, each as its words, with continued lines joined and comments dropped."""
        lines = self.text.replace("\\\n", " ").splitlines() if self.language == "sh" else []
        return [words for line in lines if (words := tuple(shlex.split(line, comments=True)))]


def blocks_of(page):
    """Every fenced block of a page, including those that are indented or name no language."""
    blocks, heading, previous = [], "", ""
    lines = iter(page.read_text("utf-8").splitlines())
    for line in lines:
        if opening := _OPENING_FENCE.match(line):
            indent, fence, language = opening.groups()
            text = ""
            while not (inside := next(lines)).strip().startswith(fence):
                text += inside.removeprefix(indent) + "\n"
            blocks.append(Block(heading, language, text, language == "text" and previous == "<!-- output -->"))
        elif line.startswith("## "):
            heading = line.removeprefix("## ")
        previous = line.strip()
    return blocks


def documented(command):
    """The words of a command that the calling test runs. It fails unless the README or a guide shows that command."""
    words = tuple(shlex.split(command))
    assert any(words in block.commands for page in WALK_THROUGHS for block in blocks_of(page)), command
    return words


def documented_section(page, heading):
    """The text of each block under a heading of a page in docs/. The calling test runs them all."""
    texts = [block.text for block in blocks_of(DOCS / page) if block.heading == heading]
    assert texts, f"{page} has no block under {heading!r}"
    return texts


@functools.cache
def _fetched_by_tests(function):
    """The literal arguments of each call that an end-to-end test makes to one of the two functions above."""
    return {
        tuple(argument.value for argument in node.args)
        for path in (CHECKOUT / "tests" / "end_to_end").glob("test_*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id == function
        if all(isinstance(argument, ast.Constant) for argument in node.args)
    }


def has_its_own_test(page, block):
    """Whether a test fetches the block's whole section with `documented_section`."""
    return (page.name, block.heading) in _fetched_by_tests("documented_section")


def untested(page):
    """The blocks and commands of a page that no test runs, and that are not marked as output or as needing a GPU."""
    fetched = {tuple(shlex.split(command)) for (command,) in _fetched_by_tests("documented")}
    found = []
    for block in blocks_of(page):
        if block.needs_gpu or block.is_output or block.language == "python" or has_its_own_test(page, block):
            continue
        if block.language != "sh":
            found.append(block.text.strip())
        found += [shlex.join(words) for words in block.commands if words[0] != "foredraft" and words not in fetched]
    return found
