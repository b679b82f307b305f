import dataclasses
import importlib
import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from foredraft import Generator, Result, Stats, cli
from foredraft.console import terminal
from foredraft.exporter import auto_export
from foredraft.exporter.checkpoint import hub
from foredraft.runtime.options import Options
from support import EOS, HELLO, edit_json, encode, invoke, pipeline, posix_only
from vision import picture, user


def run_json(*arguments, **keywords):
    return json.loads(invoke("run", *arguments, "--json", "--max-tokens", 12, **keywords).stdout)


def test_export_then_run(checkpoints, tmp_path, generator):
    out = tmp_path / "new folder" / "bundle"
    exported = invoke("export", checkpoints[0], "--draft", checkpoints[1], "-o", out, "--precision", "fp32")
    assert exported.stdout == "" and "100%" in exported.stderr
    answer = invoke("run", out, "Hello", "--max-tokens", 12, "--speculate", "model")
    assert answer.stdout_bytes.decode() == generator.generate(HELLO, max_tokens=12).text + "\n"
    assert "12 tokens" in answer.stderr and "drafted accepted" in answer.stderr


def test_json_has_the_fields_of_result_and_flags_reach_the_generator(bundles, generator):
    flags = "--temperature 0.9 --seed 5 --top-k 30 --top-p 0.9 --min-p 0.01 --repetition-penalty 1.2 --logprobs 2"
    printed = run_json(bundles["fp32"], "the", "--raw", *flags.split(), "--draft-tokens", 2, "--threads", 1)
    options = {"temperature": 0.9, "seed": 5, "top_k": 30, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.2}
    expected = generator.generate("the", max_tokens=12, logprobs=2, draft_tokens=2, **options)
    assert list(printed) == [field.name for field in dataclasses.fields(Result)]
    assert list(printed["stats"]) == [field.name for field in dataclasses.fields(Stats)]
    assert (printed["text"], printed["token_ids"]) == (expected.text, expected.token_ids)
    assert printed["logprobs"] == json.loads(json.dumps([dataclasses.asdict(entry) for entry in expected.logprobs]))


@pytest.mark.parametrize("command", [cli.run, cli.chat])
def test_every_option_is_a_flag(command):
    assert {*Options.__struct_fields__, "backend", "threads"} <= {parameter.name for parameter in command.params}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_prediction_from_a_file_and_a_smaller_context(speaking, tmp_path, encoding):
    text = "one\ntwo"
    bundle = pipeline(speaking(text)).bundle.folder
    (tmp_path / "old").write_text(text, encoding=encoding, newline="\r\n")
    result = run_json(bundle, "Hi", "--prediction", f"@{tmp_path / 'old'}")
    assert (result["text"], result["stats"]["rejected_prediction_tokens"]) == (text, 0)
    assert "Give text, or @FILE" in invoke("run", bundle, "Hi", "--prediction", "@missing", status=2).stderr
    for command in (["run", bundle, "Hi"], ["chat", bundle]):
        assert "context of 9 " in invoke(*command, "--context", 9, status=1).stderr


def test_reasoning_goes_to_standard_error(speaking):
    bundle = pipeline(speaking("<think>Let me see.</think>Yes.")).bundle.folder
    shown = invoke("run", bundle, "Hi", "--separate-reasoning")
    assert shown.stdout == "Yes.\n" and shown.stderr.startswith("Let me see.\n\n[")


def test_template_inputs_inline_and_from_a_file(checkpoint, tmp_path):
    edit_json(checkpoint / "tokenizer_config.json", chat_template="{{ tools[0].name }}{{ x }}{{ messages[0].content }}")
    (tmp_path / "tools.json").write_text('[{"name": "abc"}]', encoding="utf-8-sig")
    flags = ["--tools", f"@{tmp_path / 'tools.json'}", "--template-variables", '{"x": "de"}', "--system", "f"]
    assert run_json(checkpoint, "unused", *flags)["stats"]["prompt_tokens"] == 6


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_prompt_on_standard_input_is_read_however_it_was_saved(bundles, encoding, newline):
    clean = "  řádek\n\nthe end"
    saved = f"\n \n{clean}\n\n".replace("\n", newline).encode(encoding)
    assert run_json(bundles["fp32"], input=saved)["token_ids"] == run_json(bundles["fp32"], clean)["token_ids"]


@pytest.mark.parametrize(
    ("arguments", "stdin", "message"),
    [
        (["run", "BUNDLE"], "ok\ncafé\n".encode("cp1252"), "Line 2 of standard input"),
        (["run", "BUNDLE"], b"a stray NUL in UTF-8\0\n", "Line 1 of standard input"),
        (["run", "BUNDLE"], b"\n", "empty"),
        (["export", "", "-o", "out"], None, "name is empty"),
        (["run", "BUNDLE", "a" * 400], None, "context of 384"),
        (["run", "BUNDLE", "a", "--draft", "other"], None, "chosen at export"),
        (["run", "./nowhere", "a"], None, "does not exist"),
        (["inspect", "."], None, "not a bundle"),
        (["export", "./nowhere", "-o", "out"], None, "neither a folder"),
        (["chat", "BUNDLE", "--draft-tokens", "99"], b"Hello\n", "63 or fewer"),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_a_failure_is_one_message_and_status_1(bundles, tmp_path, monkeypatch, arguments, stdin, message):
    monkeypatch.chdir(tmp_path)
    result = invoke(*(bundles["fp32"] if a == "BUNDLE" else a for a in arguments), input=stdin, status=1)
    assert result.stdout == "" and message in result.stderr and result.stderr.count("\n") == 1


@pytest.mark.parametrize(
    "arguments",
    [
        "run b p --temperature -1",
        "run b p --top-p nan",
        "run b p --speculate oracle",
        "run b p --threads 0",
        "run b p --tools {",
        "run b p --tools @nowhere.json",
        "run b p --raw --system s",
        "chat b --max-tokens -1",
        "export t",
        "export t -o b --precision int3",
        "export t -o b --draft-precision int4",
        "export t -o b --context 0",
    ],
)
def test_wrong_usage_is_status_2(arguments):
    assert "Error:" in invoke(*arguments.split(), status=2).stderr


@posix_only
def test_a_closed_standard_input_is_an_empty_one(bundles):
    command = ["sh", "-c", '"$0" -m foredraft run "$1" <&-', sys.executable, bundles["fp32"]]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.startswith("Error: The prompt is empty")


def test_a_checkpoint_is_exported_on_first_use_and_again_when_it_changes(checkpoint, checkpoints, tmp_path):
    def exports(*flags):
        return "exporting it once" in invoke("run", checkpoint, "a", "--max-tokens", 2, *flags).stderr

    assert [exports(), exports(), exports("--draft", checkpoints[1])] == [True, False, True]
    os.utime(checkpoint / "model.safetensors", (1, 1))
    assert [exports(), exports()] == [True, False]
    assert len(list((tmp_path / "cache").iterdir())) == 3


@pytest.mark.parametrize("change", ["weights, in disguise", "an adapter's base", "the exporter", "the Hub's commit"])
def test_a_cached_bundle_does_not_outlive_what_it_was_made_from(checkpoint, tmp_path, monkeypatch, change):
    model = "someone/model" if "Hub" in change else checkpoint
    monkeypatch.setattr(hub, "fetch_small_files", lambda *arguments: checkpoint)
    monkeypatch.setattr(hub, "fetch_optional", lambda *arguments: None)
    monkeypatch.setattr(hub, "cached_commit", lambda name: checkpoint.name)
    if "adapter" in change:
        (model := tmp_path / "adapter").mkdir()
        (model / "adapter_config.json").write_text(
            json.dumps({"base_model_name_or_path": str(checkpoint), "lora_alpha": 1})
        )
        layer = "base_model.model.model.layers.0.self_attn.o_proj"
        factors = {f"{layer}.lora_A.weight": np.zeros((1, 64), "f"), f"{layer}.lora_B.weight": np.zeros((64, 1), "f")}
        save_file(factors, model / "adapter_model.safetensors")

    def exports():
        return "exporting it once" in invoke("run", model, "a", "--max-tokens", 2).stderr

    assert [exports(), exports()] == [True, False]
    if "exporter" in change:
        monkeypatch.setattr(auto_export, "_exporter_digest", lambda: "another")
    elif "Hub" in change:
        checkpoint = checkpoint.rename(tmp_path / "later")
    else:
        weights = checkpoint / "model.safetensors"
        before = weights.stat()
        weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
        os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert [exports(), exports()] == [True, False]


def test_a_system_message_can_come_from_a_file(bundles, tmp_path):
    (tmp_path / "rules.txt").write_text("Be brief, ř.\r\n", "utf-8-sig")
    from_file, given = (
        run_json(bundles["int6"], "a", "--system", text) for text in (f"@{tmp_path}/rules.txt", "Be brief, ř.")
    )
    assert (from_file["token_ids"], from_file["stats"]["prompt_tokens"]) == (
        given["token_ids"],
        given["stats"]["prompt_tokens"],
    )
    assert "@FILE" in invoke("run", bundles["int6"], "a", "--system", "@absent", status=2).stderr


def test_a_pipe_gets_utf8_under_any_code_page(bundles):
    command = [sys.executable, "-m", "foredraft", "run", bundles["int6"], "a", "--choices", '["\\u6f22\\u0159"]']
    done = subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert done.stdout.decode() == "漢ř\n"


def test_a_hub_id_is_reused_without_the_network_or_the_export_extra(checkpoint_on_the_hub, monkeypatch):
    first = run_json("someone/model", "a")
    monkeypatch.setitem(sys.modules, "foredraft.exporter.export", None)
    assert run_json("someone/model", "a")["token_ids"] == first["token_ids"]
    assert 'pip install ".[export]"' in invoke("run", "someone/other", "a", status=1).stderr


@pytest.mark.parametrize(("kernels", "bundles_made"), [("", 1), ("off", 2)])
def test_a_hub_id_gets_the_context_that_is_asked_for(
    checkpoint_on_the_hub, tmp_path, monkeypatch, kernels, bundles_made
):
    for module in ("auto_export", "export"):
        monkeypatch.setattr(importlib.import_module(f"foredraft.exporter.{module}"), "DEFAULT_CONTEXT", 64)
    monkeypatch.setenv("FOREDRAFT_KERNELS", kernels)
    assert run_json("someone/model", "ab " * 40, "--context", 300)["stats"]["prompt_tokens"] > 100
    assert len(list((tmp_path / "cache").glob("model-*"))) == bundles_made
    assert "more than the 384 positions" in invoke("run", "someone/model", "a", "--context", 999, status=1).stderr


def test_only_a_command_that_takes_a_hub_id_uses_the_network(
    checkpoint_on_the_hub, checkpoint, bundle, tmp_path, monkeypatch
):
    asked = []
    monkeypatch.setattr(hub, "fetch_small_files", lambda name, revision: asked.append(name) or checkpoint)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "out").mkdir()
    bundle.rename(tmp_path / "out" / "ship")
    (tmp_path / "lora").mkdir()
    (tmp_path / "lora" / "adapter_config.json").write_text('{"base_model_name_or_path": "someone/model"}')
    for name, command in itertools.product(
        ["out/shipped", "ou/ship", "shipped"], ["inspect", "verify", "build", "bench"]
    ):
        said = invoke(command, name, status=1).stderr
        assert f"{name} does not exist" in said.replace(os.sep, "/") and "login" not in said
    assert f"{Path('out/shipped')} does not exist" in invoke("run", "out/shipped", "a", status=1).stderr
    for arguments in (["lora"], [checkpoint, "--draft", "someone/model"]):
        assert "downloads nothing" in invoke("inspect", *arguments, status=1).stderr
    assert asked == []
    run_json("someone/model", "a")
    assert "someone/model" in invoke("inspect", "someone/model").stdout and asked == ["someone/model"]


def test_chat_keeps_the_conversation_through_errors_and_interrupts(scripted, bundle_with_end_tokens, monkeypatch):
    reply = dict(zip(encode(" ok"), [*encode("ok"), EOS], strict=True))
    scripted(lambda tokens: reply.get(tokens[-1], EOS))
    asked, stream = [], Generator.stream

    def record(self, prompt, **options):
        asked.append([message["content"][:5] for message in prompt])
        if prompt[-1]["content"] == "halt":
            raise KeyboardInterrupt
        return stream(self, prompt, **options)

    monkeypatch.setattr(Generator, "stream", record)
    lines = ["one", "", "x" * 400, "halt", "two", "/clear", "three", "/exit", "never"]
    result = invoke("chat", bundle_with_end_tokens, "--system", "s", input="\n".join(lines), status=1)
    assert result.stdout == "ok\nok\nok\n"
    assert "context of 384" in result.stderr and "stopped" in result.stderr
    assert asked[-2:] == [["s", "one", "ok", "two"], ["s", "three"]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_chat_reads_piped_lines_however_they_were_saved(bundles, encoding):
    def chat(data):
        return invoke("chat", bundles["fp32"], "--max-tokens", 5, input=data).stdout

    assert chat("jedna\r\n\r\ntři\r\n".encode(encoding)) == chat("jedna\ntři".encode())


def test_escape_sequences_from_a_model_do_not_reach_a_terminal(scripted, capsys, monkeypatch):
    script = [*encode("a\x1b[2J\tb\n"), EOS]
    generator = scripted(lambda tokens: script[(len(tokens) - 1) % len(script)])
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert terminal.print_stream(generator.stream([0])) == "a\x1b[2J\tb\n"
    assert capsys.readouterr().out == "a[2J\tb\n\n"


def test_inspect(bundles, model, monkeypatch):
    report = json.loads(invoke("inspect", bundles["int6"], "--json").stdout)
    target = report["models"]["target"]
    assert (target["precision"], target["context"], target["parameters"]) == ("int6", 384, model.num_parameters())
    assert target["memory"]["weights"] == (bundles["int6"] / "target.weights").stat().st_size
    assert report["backends"]["cpu"]["available"]
    assert "cpu: works here" in invoke("inspect", bundles["int6"]).stdout
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "cpu: unavailable. The cpu backend needs onnxruntime" in invoke("inspect", bundles["int6"]).stdout


def test_run_and_chat_take_images(vision_bundles, tmp_path):
    bundle, path, flags = vision_bundles("smolvlm"), tmp_path / "my photo.png", ("--max-tokens", 5, "--temperature", 0)
    picture(50, 37).save(path)
    with Generator(bundle, threads=1) as generator:
        one, two = (generator.generate([user(*[path] * n, "What?")], max_tokens=5, temperature=0) for n in (1, 2))
    asked = invoke("run", bundle, "What?", "--image", path, "--image", path, "--json", *flags)
    assert json.loads(asked.stdout)["token_ids"] == two.token_ids != one.token_ids
    chat = invoke("chat", bundle, *flags, input=f"/image nowhere.png\n/image '{path}'\nWhat?\n", status=1)
    assert "Cannot read the image nowhere.png" in chat.stderr
    assert chat.stdout == invoke("run", bundle, "What?", "--image", path, *flags).stdout
