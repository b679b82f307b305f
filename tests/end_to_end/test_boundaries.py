"""The public surface, and the commands and code in the docs."""

import re
import shlex
import subprocess
import sys

import pytest
from click.testing import CliRunner
from manual import BESIDE_THE_CODE, PAGES, blocks_of, has_its_own_test

import foredraft
from foredraft import cli
from foredraft.runtime.diagnostics.verify import distribution
from foredraft.runtime.options import Options
from support import CHECKOUT
from vision import picture, save_multimodal

LINK = re.compile(r"\]\((?!http)([^)#]*)#?([^)]*)\)")
ALL_PAGES = [*PAGES, *BESIDE_THE_CODE]
IMAGES = CHECKOUT / "docs" / "images.md"


def test_importing_the_package_and_the_command_loads_no_optional_dependency():
    loaded = subprocess.check_output(
        [sys.executable, "-c", "import foredraft.cli, sys; print(*sys.modules)"], text=True
    )
    optional = {"torch", "transformers", "onnx", "onnxruntime", "safetensors", "huggingface_hub", "ml_dtypes"}
    optional |= {"cuda", "tensorrt", "tensorrt_rtx", "onnxruntime_ep_webgpu", "filelock"}
    optional |= {
        "llguidance",
        "starlette",
        "uvicorn",
        "prometheus_client",
        "ray",
        "PIL",
        "prompt_toolkit",
        "PyInstaller",
    }
    assert "foredraft.cli" in loaded.split() and not optional & set(loaded.split())


def test_the_public_surface():
    types = [
        "Chunk",
        "ClosedError",
        "ContextError",
        "ForedraftError",
        "Generator",
        "QueueFullError",
        "Result",
        "Stats",
        "TokenLogprob",
    ]
    methods = {"agenerate", "astream", "close", "context", "generate", "logits", "name", "stream", "tokenize"}
    methods |= {"aclose", "takes_images"}
    assert foredraft.__all__ == [*types, "create_app"]
    assert {name for name in vars(foredraft.Generator) if name[0] != "_"} == methods
    commands = {"bench", "build", "cache", "chat", "distill", "export", "inspect", "run", "serve", "tune", "verify"}
    assert set(cli.main.commands) == commands


def run_blocks(*pages, on_tensorrt=False):
    """Runs the pages' Python blocks and `foredraft` commands, and returns how many it ran.

    A page's Python blocks share their variables. A command that several pages show is run once. Blocks that need a GPU
    are left out, except that TensorRT's are run if its stand-in is in place.
    """
    programs, commands = 0, set()
    for page in pages:
        variables = {}
        for block in blocks_of(page):
            is_for_tensorrt = on_tensorrt and not re.search("--backend (cuda|webgpu)", block.text)
            if has_its_own_test(page, block) or (block.needs_gpu and not is_for_tensorrt):
                continue
            if block.language == "python":
                exec(block.text, variables)
                programs += 1
            for words in block.commands:
                if words[0] == "foredraft" and words not in commands:
                    result = CliRunner().invoke(cli.main, words[1:], input="Hello\n")
                    assert result.exit_code == 0, f"{page.name}: {shlex.join(words)}: {result.output}"
                    commands.add(words)
    return programs + len(commands)


@pytest.mark.slow
@pytest.mark.parametrize("on_gpu", [False, True])
def test_the_commands_and_code_in_the_docs_run(checkpoint_on_the_hub, tmp_path, monkeypatch, request, on_gpu):
    """With a tiny checkpoint standing in for every model on the Hub, and stand-ins for a GPU."""
    if on_gpu:
        request.getfixturevalue("stand_in")(sm=89, every_form=True)
    monkeypatch.setattr(distribution, "SAMPLES", 150)  # test_verify.py and test_install.py draw all of them
    monkeypatch.chdir(tmp_path)
    pages = [page for page in PAGES if (page.name == "deployment.md") == on_gpu and page != IMAGES]
    assert run_blocks(*pages, on_tensorrt=on_gpu) >= 8


@pytest.mark.slow
def test_the_page_on_images_runs(checkpoint_on_the_hub, tmp_path, monkeypatch):
    checkpoint = save_multimodal(tmp_path / "checkpoint", "smolvlm")
    monkeypatch.setattr("foredraft.exporter.checkpoint.hub.fetch_small_files", lambda *arguments: checkpoint)
    monkeypatch.chdir(tmp_path)
    picture(50, 37).save("photo.jpg")
    assert run_blocks(IMAGES) == 3


def test_the_docs_cover_every_option_and_flag():
    api, commands = ((CHECKOUT / "docs" / name).read_text(encoding="utf-8") for name in ("api.md", "commands.md"))
    assert [name for name in Options.__struct_fields__ if f"`{name}`" not in api] == []
    parameters = [p for c in cli.main.commands.values() for p in c.params if p.name not in Options.__struct_fields__]
    assert [p.opts for p in parameters if p.opts[0][0] == "-" and p.opts[0] not in commands] == []


def test_links_between_pages_resolve():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    broken = []
    links = [(page, *link) for page in ALL_PAGES for link in LINK.findall(page.read_text("utf-8"))]
    for page, file, anchor in links:
        linked = page.parent / file if file else page
        if not linked.exists() or (anchor and anchor not in anchors(linked)):
            broken.append((str(page.relative_to(CHECKOUT)), file, anchor))
    assert BESIDE_THE_CODE and links and broken == []


def test_the_files_that_the_docs_name_exist():
    sources = subprocess.check_output(["git", "ls-files", "*.py"], cwd=CHECKOUT, text=True).split()
    named = {name for page in ALL_PAGES for name in re.findall(r"`([a-z\d_/]+\.py)`", page.read_text("utf-8"))}
    assert named and [name for name in named if not any(f"/{path}".endswith(f"/{name}") for path in sources)] == []


def test_the_folder_map_has_every_folder():
    folder_map = (CHECKOUT / "docs" / "architecture.md").read_text("utf-8").split("## Folders")[1].split("```")[1]
    packages = [
        *CHECKOUT.glob("[a-z]*/__init__.py"),
        *CHECKOUT.glob("[a-z]*/*/__init__.py"),
        *CHECKOUT.glob("[a-z]*/*/*/__init__.py"),
        *CHECKOUT.glob("[a-z]*/*/*/*/__init__.py"),
    ]
    unmapped = ("benchmarks", "build")  # `pip install .` leaves the second
    folders = {path.parent.name for path in packages if path.relative_to(CHECKOUT).parts[0] not in unmapped}
    assert set(re.findall(r"(\w+)/", folder_map)) == folders
