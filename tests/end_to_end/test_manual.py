"""That every block of the README and the guides has a test, and the tests of those that need a process of their own.

test_boundaries.py runs the `foredraft` commands and the Python blocks, and test_install.py the installs.
"""

import re
import shlex
import subprocess

import click
import pytest
from manual import WALK_THROUGHS, blocks_of, documented, documented_section, untested

from foredraft import Generator, cli
from servers import serving
from support import CHECKOUT


@pytest.mark.parametrize("page", WALK_THROUGHS, ids=lambda page: page.name)
def test_every_block_is_run_by_a_test_or_marked_as_needing_a_gpu(page):
    assert blocks_of(page)
    assert untested(page) == [], "tests/README.md says how to test a block, or how to mark it"


def test_the_readme_calls_no_other_page_a_guide():
    guides = (CHECKOUT / "README.md").read_text("utf-8").split("| **Guides** |")[1].split("| **")[0]
    assert [CHECKOUT / link for link in re.findall(r"\]\((.*?)\)", guides)] == WALK_THROUGHS[1:]


@pytest.mark.parametrize(
    ("markdown", "expected"),
    [
        ("```sh\nforedraft run bundle Hi\nmake coffee  # first\n```", ["make coffee"]),
        ("```sh\nmake coffee\n# Needs a GPU\n```", ["make coffee"]),
        ("```sh\n# Needs a GPU\nmake coffee\n```", []),
        ("```console\n$ foredraft run bundle Hi\n```", ["$ foredraft run bundle Hi"]),
        ("```\nmake coffee\n```", ["make coffee"]),
        ("1. Then:\n\n   ~~~toml\n   key = 1\n   ~~~", ["key = 1"]),
        ("```text\nHello\n```", ["Hello"]),
        ("<!-- output -->\n```text\nHello\n```", []),
        ("<!-- output -->\n```sh\nmake coffee\n```", ["make coffee"]),
    ],
)
def test_an_untested_block_would_be_found(tmp_path, markdown, expected):
    (tmp_path / "guide.md").write_text(markdown)
    assert untested(tmp_path / "guide.md") == expected


def test_the_commands_that_need_a_gpu_have_valid_arguments(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = [block for page in WALK_THROUGHS for block in blocks_of(page) if block.needs_gpu]
    commands = [words[1:] for block in blocks for words in block.commands if words[0] == "foredraft"]
    refused = []
    for name, *arguments in commands:
        try:
            cli.main.commands[name].make_context(name, arguments)
        except click.UsageError as error:
            refused.append((name, arguments, error.format_message()))
    assert commands and refused == []


def test_ci_runs_the_readmes_test_command():
    lines = (CHECKOUT / ".ci" / "run").read_text("utf-8").splitlines()
    assert documented("make test") in [tuple(line.split()[:2]) for line in lines]


@pytest.mark.slow
def test_make_demo_exports_a_pair_and_compares_its_answers(checkpoints, tmp_path):
    """With tiny checkpoints for the two models, and in the tests' environment, which `--old-file` leaves as it is."""
    models = [f"DEMO_TARGET={checkpoints[0]}", f"DEMO_DRAFT={checkpoints[1]}", f"DEMO={tmp_path / 'demo'}"]
    command = [*documented("make demo"), "--old-file=.venv/.runtime", *models]
    output = subprocess.check_output(command, cwd=CHECKOUT, text=True, errors="replace")
    assert "Same tokens: yes" in output


@pytest.mark.slow
def test_the_guides_client_gets_an_answer_from_its_server(bundles, tmp_path, monkeypatch, capsys):
    """On a free port, in place of the default one."""
    command, client = documented_section("embedding.md", "8. Offer the model over HTTP")
    program, verb, _, *flags = shlex.split(command)
    address = "http://127.0.0.1:8000/v1"
    assert (program, verb) == ("foredraft", "serve") and address in client
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    variables = {}
    with serving(tmp_path / "log", bundles["int6"], *flags) as (_, url):
        exec(client.replace(address, url), variables)
    with Generator(bundles["int6"]) as generator:
        assert capsys.readouterr().out == generator.generate(variables["messages"], max_tokens=20).text + "\n"
