"""The public surface, and the commands and code in the docs."""

import re
import shlex
import subprocess
import sys

import pytest
from click.testing import CliRunner

import foredraft
from foredraft import cli
from foredraft.exporter.checkpoint import hub
from foredraft.runtime.options import Options
from support import CHECKOUT

PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").glob("*.md"))]


def test_importing_the_package_and_the_command_loads_no_optional_dependency():
    loaded = subprocess.check_output(
        [sys.executable, "-c", "import foredraft.cli, sys; print(*sys.modules)"], text=True
    )
    optional = {"torch", "transformers", "onnx", "onnxruntime", "safetensors", "huggingface_hub", "ml_dtypes"}
    optional |= {"cuda", "tensorrt", "tensorrt_rtx", "onnxruntime_ep_webgpu", "filelock"}
    optional |= {"llguidance", "starlette", "uvicorn", "prometheus_client", "ray"}
    assert "foredraft.cli" in loaded.split() and not optional & set(loaded.split())


def test_the_public_surface():
    types = ["Chunk", "ForedraftError", "Generator", "QueueFullError", "Result", "Stats", "TokenLogprob"]
    methods = {"agenerate", "astream", "close", "generate", "logits", "stream"}
    assert foredraft.__all__ == [*types, "create_app"]
    assert {name for name in vars(foredraft.Generator) if name[0] != "_"} == methods
    commands = {"bench", "build", "chat", "distill", "export", "inspect", "run", "serve", "tune", "verify"}
    assert set(cli.main.commands) == commands


@pytest.mark.slow
@pytest.mark.parametrize("on_gpu", [False, True])
def test_the_commands_and_code_in_the_docs_run(checkpoints, tmp_path, monkeypatch, request, on_gpu):
    """With a tiny checkpoint standing in for every model on the Hub, and stand-ins for a GPU."""
    if on_gpu:
        request.getfixturevalue("stand_in")(sm=89)
    monkeypatch.setattr(hub, "fetch_small_files", lambda *arguments: checkpoints[0])
    monkeypatch.chdir(tmp_path)
    ran = 0
    for page in [page for page in PAGES if (page.name == "deployment.md") == on_gpu]:
        for language, block in re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S):
            if language == "python":
                exec(block, {})
                ran += 1
            for line in re.findall(r"^foredraft (.*)", block.replace("\\\n", " "), re.M) if language == "sh" else []:
                result = CliRunner().invoke(cli.main, shlex.split(line, comments=True), input="Hello\n")
                assert result.exit_code == 0, f"{page.name}: {line}: {result.output}"
                ran += 1
    assert ran >= 8


def test_the_docs_cover_every_option_and_flag():
    api, commands = ((CHECKOUT / "docs" / name).read_text(encoding="utf-8") for name in ("api.md", "commands.md"))
    assert [name for name in Options.__struct_fields__ if f"`{name}`" not in api] == []
    parameters = [p for c in cli.main.commands.values() for p in c.params if p.name not in Options.__struct_fields__]
    assert [p.opts for p in parameters if p.opts[0][0] == "-" and p.opts[0] not in commands] == []


def test_links_between_pages_resolve():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8"))]
    assert links and [link for page, link in links if not (page.parent / link).exists()] == []
