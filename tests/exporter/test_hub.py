"""The real Hub client and the real command, against a small Hub on the loopback interface."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
import torch
from safetensors.torch import load_file, save_file

from foredraft.engines.bundle.reader import open_bundle
from support import edit_json

# The command, without the waits between the client's retries.
IMPATIENT = "import runpy, time; time.sleep = lambda seconds: None; runpy.run_module('foredraft', run_name='__main__')"
ROUTE = re.compile(r"(/api/models)?/own/([^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?")


class Hub(BaseHTTPRequestHandler):
    """`server.models` has the folder of each name and revision."""

    def do_GET(self):
        if not (route := ROUTE.fullmatch(unquote(urlsplit(self.path).path))):
            return self.answer(404)
        _, name, action, revision, file = route.groups()
        if status := {"forbidden": 403, "mirrored": 404, "broken": 500}.get(name):
            return self.answer(status)
        if name not in self.server.models:
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        commits = {hashlib.sha1(f"{name}{label}".encode()).hexdigest(): label for label in self.server.models[name]}
        label = commits.get(revision, revision or "main")
        if (folder := self.server.models[name].get(label)) is None:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        commit, paths = next(commit for commit in commits if commits[commit] == label), sorted(folder.iterdir())
        if action == "tree":
            listing = [{"type": "file", "path": p.name, "size": p.stat().st_size, "oid": digest(p)} for p in paths]
            return self.answer(200, body=json.dumps(listing).encode())
        if action != "resolve":
            commit = "f" * 40 if name == "lagging" else commit
            about = {"id": f"own/{name}", "sha": commit, "siblings": [{"rfilename": path.name} for path in paths]}
            return self.answer(200, body=json.dumps(about).encode())
        if name == "gated":
            return self.answer(401, {"X-Error-Code": "GatedRepo"})
        if not (folder / file).exists():
            return self.answer(404, {"X-Error-Code": "EntryNotFound"})
        self.server.fetched.add(file)
        self.answer(200, {"X-Repo-Commit": commit, "ETag": digest(folder / file)}, (folder / file).read_bytes())

    do_HEAD = do_GET

    def answer(self, status, headers=None, body=b"{}"):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *arguments):
        pass


def digest(path):
    return hashlib.sha1(path.read_bytes()).hexdigest()


@pytest.fixture
def hub(checkpoints, tmp_path):
    def altered(name, **config):
        folder = shutil.copytree(checkpoints[0], tmp_path / name)
        edit_json(folder / "config.json", **config)
        (folder / "code.py").write_text("raise SystemExit('Remote code was run.')")
        return folder

    pickled = altered("pickled")
    torch.save(load_file(pickled / "model.safetensors"), pickled / "pytorch_model.bin")
    (pickled / "model.safetensors").unlink()
    (tmp_path / "gguf").mkdir()
    (tmp_path / "gguf" / "model.Q4_K_M.gguf").write_bytes(b"GGUF")
    (adapter := tmp_path / "adapter").mkdir()
    (adapter / "adapter_config.json").write_text('{"base_model_name_or_path": "own/pickled", "lora_alpha": 1}')
    factors = {"lora_A": torch.ones(1, 64), "lora_B": torch.ones(64, 1)}
    layer = "base_model.model.model.layers.0.self_attn.o_proj"
    save_file(
        {f"{layer}.{name}.weight": factor for name, factor in factors.items()}, adapter / "adapter_model.safetensors"
    )
    licensed = altered("licensed")
    (licensed / "README.md").write_text("---\nlicense: mit\n---\n")
    for folder in (licensed, adapter):
        (folder / "LICENSE.txt").write_text(f"Terms of {folder.name}")
    (altered("bare") / "config.json").unlink()
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.fetched = set()
        server.models = {
            "model": {"main": checkpoints[0], "v2": altered("v2", max_position_embeddings=99)},
            "licensed": {"main": licensed},
            "gated": {"main": checkpoints[0]},
            "lagging": {"main": checkpoints[0]},
            "bare": {"main": tmp_path / "bare"},
            "pickled": {"main": pickled},
            "gguf": {"main": tmp_path / "gguf"},
            "adapter": {"main": adapter},
            "domino": {"main": altered("domino", architectures=["DominoDraftModel"], dflash_config={})},
            "remote": {"main": altered("remote", auto_map={"AutoModelForCausalLM": "code.Own"})},
            "unknown": {"main": altered("unknown", model_type="gpt_neox")},
        }
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def export(hub, tmp_path):
    def run(*arguments, status=1, **variables):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path / "home")}
        environment |= {"HF_HUB_DISABLE_TELEMETRY": "1", "no_proxy": "127.0.0.1", **variables}
        command = [sys.executable, "-c", IMPATIENT, "export", *arguments, "-o", tmp_path / "out", "--force"]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
        return done.stderr

    return run


@pytest.mark.matrix(quick="gated")
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["own/gated"], "own/gated is gated.*hf auth login"),
        (["own/missing"], "own/missing is neither a folder nor a model.*spelling"),
        (["own/forbidden"], r"access was refused \(HTTP 403\).*hf auth login"),
        (["own/mirrored", "--revision", "v9"], "no such model, or no revision 'v9'"),
        (["own/broken"], "answered HTTP 500.*try again later"),
        (["own/model", "--revision", "v9"], "own/model has no revision 'v9'.*branch, a tag or a commit"),
        (["own/model", "--revision", ""], "revision of own/model is empty"),
        (["own/model", "--draft", "own/model", "--draft-revision", "v9"], "no revision 'v9'"),
        (["own/gguf"], "own/gguf is in llama.cpp's GGUF format.*Name the checkpoint that it was made from"),
        (["own/model", "--draft", "own/domino"], "kind 'Domino' are not implemented"),
        (["own/bare"], "own/bare has no config.json"),
        (["own/remote"], "remote code.*never run"),
        (["own/unknown"], "'gpt_neox' is not supported.*--via optimum"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_each_failure_is_explained_before_any_weights_download(hub, export, tmp_path, arguments, message):
    assert re.search(f"Error: .*{message}", export(*arguments))
    assert not hub.fetched & {"model.safetensors", "pytorch_model.bin", "code.py"} and not (tmp_path / "out").exists()


def test_each_model_has_its_own_revision(export, tmp_path):
    export("own/model", "--draft", "own/model", "--draft-revision", "v2", status=0)
    manifest = open_bundle(tmp_path / "out").manifest
    found = [(graph.source, graph.geometry.context) for graph in manifest.graphs.values()]
    assert found == [("own/model", 384), ("own/model@v2", 99)]
    commits = [hashlib.sha1(name).hexdigest() for name in (b"modelmain", b"modelv2")]
    assert [origin.commit for origin in manifest.origins.values()] == commits


@pytest.mark.slow
def test_an_adapter_brings_its_base_model_whose_weights_may_be_pickled(export, tmp_path):
    export("own/adapter", status=0)
    manifest = open_bundle(tmp_path / "out").manifest
    assert (manifest.origins["target"].name, manifest.adapters["target"].name) == ("own/pickled", "own/adapter")
    assert manifest.adapters["target"].commit == hashlib.sha1(b"adaptermain").hexdigest()


@pytest.mark.slow
def test_a_mirror_may_name_a_newer_commit_than_it_has(export, tmp_path):
    export("own/lagging", status=0)
    assert open_bundle(tmp_path / "out").manifest.target.source == "own/lagging"


@pytest.mark.slow
def test_without_a_network_the_cache_serves_and_a_gap_in_it_is_not_blamed_on_the_model(hub, export, tmp_path):
    export("own/model", status=0)
    hub.shutdown()
    hub.server_close()
    export("own/model", status=0)
    assert re.search("can't be downloaded.*Check the network", export("own/gated"))
    assert "HF_HUB_OFFLINE is set" in export("own/gated", HF_HUB_OFFLINE="1")
    next((tmp_path / "home").rglob("model.safetensors")).unlink()
    assert re.search("can't be downloaded.*Check the network", export("own/model"))


def test_the_licences_of_a_model_and_its_adapter_are_fetched_and_serve_offline(export, hub, tmp_path):
    def licenses(*flags, **variables):
        assert "may lack the licence" not in export("own/licensed", *flags, status=0, **variables)
        assert open_bundle(tmp_path / "out").manifest.origins["target"].license == "mit"
        return {path.parent.name: path.read_text() for path in tmp_path.glob("out/licenses/*/LICENSE.txt")}

    assert licenses("--adapter", "own/adapter") == {"target": "Terms of licensed", "target-adapter": "Terms of adapter"}
    assert licenses(HF_HUB_OFFLINE="1") == {"target": "Terms of licensed"}
    assert "code.py" not in hub.fetched
