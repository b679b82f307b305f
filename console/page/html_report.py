"""The report of `foredraft bench`: one HTML file, with no scripts and nothing to fetch."""

import dataclasses
import os
from pathlib import Path

from msgspec.structs import replace

from ...engines.files import write_atomically
from ...errors import ForedraftError
from ...runtime.diagnostics.bench.run import Measurement
from .. import bench
from . import charts
from .rendering import render

_HIDDEN = "\N{BLACK SMALL SQUARE}"  # in the place of a token
_REMEDY = "Give `--report` a file name in a folder that you can write to."


def check_writable(path: Path, prompts: Path | None) -> None:
    """Raises ForedraftError if the report can't be written to `path`, or would replace the `prompts` file.

    Call it before minutes go into measuring.
    """
    if prompts and path.exists() and path.samefile(prompts):
        raise ForedraftError(f"The report would replace the prompts in {path}. Give `--report` another file name.")
    if (path.exists() and not path.is_file()) or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise ForedraftError(f"Cannot write the report to {path}. {_REMEDY}")


def write_page(found: Measurement, path: Path, is_private: bool) -> None:
    """Writes the measurement to `path` as a web page.

    A page is made to be passed on. So with `is_private`, which means that the user gave some of the text, its trace
    shows no word of prompt or answer.
    """
    if is_private:
        steps = [[replace(piece, text=_HIDDEN * len(piece.token_ids)) for piece in step] for step in found.trace.steps]
        found = dataclasses.replace(found, trace=dataclasses.replace(found.trace, prompt="", steps=steps))
    page = render("page.html.jinja", found=found, words=bench, charts=charts)
    try:
        write_atomically(path.resolve(), page.encode(errors="replace"))
    except OSError as error:
        raise ForedraftError(f"Cannot write the report to {path}: {error.strerror}. {_REMEDY}") from None
