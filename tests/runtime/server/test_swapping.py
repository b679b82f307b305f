"""`serve` takes up a replaced bundle, and drops no request."""

import gc
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

from foredraft import ForedraftError, Generator, create_app
from foredraft.runtime.server import hosting
from foredraft.runtime.server.settings import ServerSettings
from servers import client_for, running, wait_until
from support import HELLO, edit_manifest, make_bundle, pipeline, save_checkpoint, tiny_model

ASKED = {"model": "any", "messages": HELLO, "max_tokens": 24, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    """Two bundles, and what each answers."""
    folder, found = tmp_path_factory.mktemp("versions"), {}
    for seed in (1, 2):
        bundle = make_bundle(folder / f"{seed}", save_checkpoint(folder / f"in{seed}", tiny_model(seed)), None, "int8")
        with Generator(bundle, threads=1) as generator:
            found[bundle] = generator.generate(HELLO, max_tokens=24, ignore_eos=True).text
    assert len({*found.values()}) == 2
    return list(found.items())


@pytest.fixture
def hosted(versions, tmp_path, monkeypatch):
    """The folder that is served, a client, and weak references to all that was loaded."""
    monkeypatch.setattr(hosting, "POLL", 0.02)
    monkeypatch.setattr(hosting, "_collect_garbage", lambda: None)  # which takes long beside torch
    monkeypatch.setattr(ServerSettings, "start_log", lambda self: None)
    loaded, load = [], ServerSettings.load
    monkeypatch.setattr(ServerSettings, "load", lambda self: _noted(load(self), loaded))
    folder = shutil.copytree(versions[0][0], tmp_path / "bundle")
    given = {"bundle": folder, "host": "", "max_queue": 64, "threads": 1, "separate_reasoning": True}
    given |= dict.fromkeys(["api_keys", "cors_origins", "allowed_hosts"], ())
    settings = ServerSettings(**dict.fromkeys(ServerSettings.__dataclass_fields__) | given)
    with closing(hosting.Host(settings)) as host, running(host.app) as url, client_for(f"{url}/v1") as client:
        yield folder, client, loaded


def _noted(generator, loaded):
    loaded.append(weakref.ref(pipeline(generator)))
    return generator


def rename_over(folder, source):
    new = shutil.copytree(source, folder.with_name("new"))
    old = folder.rename(folder.with_name("old"))
    new.rename(folder)
    shutil.rmtree(old)


def said(client, streamed=False):
    if streamed:
        return "".join(event.choices[0].delta.content for event in client.chat.completions.create(**ASKED, stream=True))
    return client.chat.completions.create(**ASKED).choices[0].message.content


@contextmanager
def under_load(client):
    """Yields the answers of eight clients, which ask until the block ends."""
    answers, done = [], threading.Event()

    def keep_asking(streamed):
        while not done.is_set():
            answers.append(said(client, streamed))

    with ThreadPoolExecutor(8) as pool:
        clients = [pool.submit(keep_asking, number % 2) for number in range(8)]
        try:
            yield answers
        finally:
            done.set()
    for each in clients:
        each.result()


def test_swaps_under_load_lose_no_request_and_free_each_earlier_model(hosted, versions):
    folder, client, loaded = hosted
    stored = client.responses.create(input="Hi", max_output_tokens=2)
    with under_load(client) as answers:
        for swap in (1, 0, 1):
            bundle, expected = versions[swap]
            rename_over(folder, bundle)
            wait_until(lambda expected=expected: said(client) == expected)
    assert {*answers} == {text for _, text in versions}
    assert client.responses.create(input="Hi", max_output_tokens=2, previous_response_id=stored.id).usage
    wait_until(lambda: gc.collect() >= 0 and [bool(each()) for each in loaded] == [False, False, False, True])


def test_a_bundle_that_does_not_load_leaves_the_earlier_one_until_it_is_mended(hosted, versions, caplog):
    folder, client, loaded = hosted
    (_, before), (bundle, after) = versions
    shutil.copy(bundle / "manifest.json", folder)  # as a copy over the files may begin
    wait_until(lambda: "the earlier bundle stays" in caplog.text)
    assert said(client) == before
    shutil.copytree(bundle, folder, dirs_exist_ok=True)
    wait_until(lambda: said(client) == after)
    assert len(loaded) == 2


def test_a_context_that_the_earlier_models_memory_would_cut_is_not_taken(hosted, versions, monkeypatch, caplog):
    folder, client, _ = hosted
    monkeypatch.setattr("foredraft.runtime.pipeline.default_context", lambda manifest, free: 100)
    edit_manifest(folder, label="a later one")
    wait_until(lambda: "a context of only 100" in caplog.text)
    assert client.models.list().data[0].max_model_len > 100


def test_an_application_switches_its_mounted_app_and_drains(versions):
    old, new = (Generator(bundle, threads=1) for bundle, _ in versions)
    app = create_app(old)
    with new, running(app) as url, client_for(f"{url}/v1") as client:
        with pytest.raises(ForedraftError, match="expected a Generator"):
            app.switch_to("bundle")
        with under_load(client) as answers:
            wait_until(lambda: answers)
            app.switch_to(new)
            old.close(drain=60)
            assert said(client) == versions[1][1]
