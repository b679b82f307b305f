import dataclasses
import shutil

import pytest

from foredraft import Generator
from foredraft.engines.registry import BACKENDS
from support import END_OF_TURN, EOS, ScriptedBackend, edit_json, make_bundle, save_checkpoint, tiny_model


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FOREDRAFT_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def model():
    return tiny_model()


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory, model):
    """A target, and a draft that agrees with it about half the time."""
    folder = tmp_path_factory.mktemp("checkpoints")
    return save_checkpoint(folder / "target", model), save_checkpoint(folder / "draft", tiny_model(noise=0.015))


@pytest.fixture(scope="session")
def bundles(tmp_path_factory, checkpoints):
    folder = tmp_path_factory.mktemp("bundles")
    return {name: make_bundle(folder / name, *checkpoints, precision=name) for name in ("fp32", "int8", "int4")}


@pytest.fixture
def generator(bundles):
    with Generator(bundles["fp32"], threads=1) as opened:
        yield opened


@pytest.fixture
def checkpoint(tmp_path, checkpoints):
    """A copy of the target that a test may alter."""
    return shutil.copytree(checkpoints[0], tmp_path / "checkpoint")


@pytest.fixture
def bundle(tmp_path, bundles):
    """A copy that a test may alter."""
    return shutil.copytree(bundles["fp32"], tmp_path / "bundle")


@pytest.fixture(scope="session")
def bundle_with_end_tokens(tmp_path_factory, checkpoints):
    folder = tmp_path_factory.mktemp("ending")
    target = shutil.copytree(checkpoints[0], folder / "target")
    edit_json(target / "config.json", eos_token_id=[EOS, END_OF_TURN])
    return make_bundle(folder / "bundle", target, checkpoints[1])


@pytest.fixture
def scripted(bundle_with_end_tokens, monkeypatch):
    """Opens a generator whose models are functions of their tokens. The draft defaults to a perfect one."""

    def open_generator(target, draft=None, context=384):
        def open_backend(folder, graph, threads):
            return ScriptedBackend(draft if draft and graph.graph == "draft.onnx" else target, context)

        monkeypatch.setitem(BACKENDS, "cpu", dataclasses.replace(BACKENDS["cpu"], open=open_backend))
        return Generator(bundle_with_end_tokens)

    return open_generator
