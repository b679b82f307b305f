"""The bundles that `run` exports by itself: listing them, removing them, and opening them by their Hub id."""

import json
import os
import shutil
import subprocess
import sys
from functools import partial

import pytest

from foredraft import ForedraftError, Generator
from foredraft.engines.bundle.manifest import CACHE_RECORD_FILE
from foredraft.engines.files import try_lock
from foredraft.engines.kernels import library, shared_weights
from foredraft.exporter import auto_export
from foredraft.exporter.checkpoint import hub
from foredraft.exporter.settings import ExportSettings
from support import HELLO, edit_manifest, invoke, pipeline

ID = "someone/model"
DIGITS = "0123456789abcdef"


@pytest.fixture
def cache(tmp_path, checkpoint_on_the_hub, monkeypatch):
    """Its path. Exports go without warming, which takes most of their time."""
    monkeypatch.setattr(auto_export, "ExportSettings", unwarmed := partial(ExportSettings, warm=False))
    unwarmed.backend = ExportSettings.backend
    return tmp_path / "cache"


def cached(cache, model, *flags):
    """Runs it, and returns the bundle that this adds."""
    before = set(cache.glob("*-*"))
    invoke("run", model, "a", "--max-tokens", 1, *flags)
    (added,) = set(cache.glob("*-*")) - before
    return added


def listed(*fields):
    rows = json.loads(invoke("cache", "list", "--json").stdout)["bundles"]
    return {row["name"]: tuple(row[field] for field in fields) for row in rows}


def opened(*arguments, **keywords):
    with Generator(*arguments, threads=1, **keywords) as generator:
        return pipeline(generator).bundle.folder


def as_of_an_earlier_release(bundle, label):
    copy = shutil.copytree(bundle, bundle.with_name(f"{label}-{DIGITS}"))
    (copy / CACHE_RECORD_FILE).unlink()
    edit_manifest(copy, created_by="foredraft 0.1.0")
    return copy


def test_an_empty_cache_is_listed_without_being_made(cache):
    shown = invoke("cache", "list")
    assert shown.stdout == "" and f"No bundles are cached in {cache}" in shown.stderr
    assert json.loads(invoke("cache", "list", "--json").stdout) == {"folder": str(cache), "bundles": []}
    for model in (ID, "", ".", "..", "*"):
        assert "foredraft cache list" in invoke("cache", "remove", model, status=1).stderr
    assert not cache.exists()


def test_the_list_tells_what_this_release_would_still_use(cache, checkpoint, checkpoints, monkeypatch):
    monkeypatch.chdir(checkpoint.parent)
    of_hub, of_folder = cached(cache, ID), cached(cache, "checkpoint", "--draft", checkpoints[1])
    monkeypatch.chdir(cache)
    assert listed("model", "draft", "backend", "status") == {
        of_hub.name: (ID, None, "cpu", "current"),
        of_folder.name: (str(checkpoint), str(checkpoints[1]), "cpu", "current"),
    }
    assert listed("size")[of_hub.name] == (sum(path.stat().st_size for path in of_hub.rglob("*") if path.is_file()),)
    (line,) = [line.split() for line in invoke("cache", "list").stdout.splitlines() if ID in line]
    assert line[:3] + line[-2:] == [ID, "-", "cpu", "current", of_hub.name]

    for change, outdated in (("commit", {of_hub}), ("exporter", {of_hub, of_folder}), ("files", {of_folder})):
        with monkeypatch.context() as patch:
            if change == "commit":
                patch.setattr(hub, "cached_commit", lambda name: "a later one")
            elif change == "exporter":
                patch.setattr(auto_export, "_exporter_digest", lambda: "another")
            else:
                os.utime(checkpoint / "model.safetensors", (1, 1))
            assert {cache / name for name, (status,) in listed("status").items() if status != "current"} == outdated


def test_old_damaged_and_unfinished_bundles_are_listed_and_removed(cache):
    whole = cached(cache, ID)
    old = as_of_an_earlier_release(whole, "model")
    cut, nameless, later = (shutil.copytree(old, cache / f"model-{digit * 16}") for digit in "123")
    (cut / "target.weights").write_bytes(b"")
    (nameless / "manifest.json").write_text("{")
    shutil.copy(whole / CACHE_RECORD_FILE, later)
    edit_manifest(later, format_version=99)
    unfinished = cache / f".model-{'4' * 16}.partial"
    (unfinished / "new").mkdir(parents=True)
    (unfinished / "new" / "target.weights").write_bytes(bytes(5000))
    assert listed("model", "status") == {
        whole.name: (ID, "current"),
        old.name: (ID, "outdated"),
        cut.name: (ID, "damaged"),
        nameless.name: (None, "damaged"),
        later.name: (ID, "outdated"),
        unfinished.name: (None, "unfinished"),
    }
    assert invoke("cache", "remove", unfinished.name).stdout == f"Removed {unfinished.name}: freed 5 kB.\n"
    assert invoke("cache", "remove", cut).stdout.count("Removed") == 1
    assert invoke("cache", "remove", ID).stdout.count("Removed") == 4
    assert list(cache.iterdir()) == []


def test_run_says_how_to_replace_a_damaged_bundle(cache):
    bundle = cached(cache, ID)
    (bundle / "tokenizer.json").unlink()
    assert f"foredraft cache remove {bundle.name}" in invoke("run", ID, "a", status=1).stderr
    with pytest.raises(ForedraftError, match=f"damaged.*foredraft cache remove {bundle.name}"):
        Generator(ID)


def test_a_folder_and_a_hub_id_of_the_same_name_stay_apart(cache, checkpoint, tmp_path, monkeypatch):
    twin = shutil.copytree(checkpoint, tmp_path / "other" / "checkpoint")
    monkeypatch.chdir(twin.parent)
    of_twin = cached(cache, "checkpoint")
    old = as_of_an_earlier_release(of_twin, "checkpoint")
    monkeypatch.chdir(cache)
    with pytest.raises(ForedraftError, match="no model of that name is cached"):
        Generator("checkpoint")
    of_hub, of_folder = cached(cache, "someone/checkpoint"), cached(cache, checkpoint)

    invoke("cache", "remove", "another/checkpoint", status=1)
    invoke("cache", "remove", f"{twin}/")
    assert set(cache.iterdir()) == {of_hub, of_folder} and old.name not in listed()
    assert (twin / "model.safetensors").exists()
    shutil.rmtree(checkpoint)
    invoke("cache", "remove", checkpoint)
    assert list(cache.iterdir()) == [of_hub]


def test_nothing_else_is_ever_removed(cache, bundle, tmp_path):
    ours = cached(cache, ID)
    shutil.copytree(ours, cache / "my-own-export")
    (cache / f"link-{DIGITS}").symlink_to(bundle)
    (cache / f"file-{DIGITS}").write_text("mine")
    for name in (f"photos-{DIGITS}", f".photos-{DIGITS}.partial", "trials"):
        (cache / name).mkdir()
        (cache / name / "manifest.json").write_text("{}")
    (ours / "notes.txt").write_text("mine")
    before = set(tmp_path.rglob("*"))

    assert list(listed()) == [ours.name]
    for path in [*(set(cache.iterdir()) - {ours}), bundle, cache]:
        for name in (path, path.name, f"../{path.name}"):
            assert "No bundle of" in invoke("cache", "remove", name, status=1).stderr
    assert "such as notes.txt" in invoke("cache", "remove", ID, status=1).stderr
    assert set(tmp_path.rglob("*")) == before

    (ours / "notes.txt").unlink()
    (ours / "tokenizer.json").unlink()
    (ours / "tokenizer.json").symlink_to(bundle / "tokenizer.json")
    invoke("cache", "remove", ID)
    assert set(tmp_path.rglob("*")) == {path for path in before if not path.is_relative_to(ours)}


def test_an_export_that_is_at_work_is_left_alone(cache):
    whole = cached(cache, ID)
    old = as_of_an_earlier_release(whole, "model")
    staging = cache / f".{whole.name}.partial"
    (staging / "new").mkdir(parents=True)
    with (staging / "lock").open("ab") as lock:
        assert try_lock(lock)
        refused = invoke("cache", "remove", ID, status=1)
    assert "An export is at work" in refused.stderr and old.name in refused.stdout
    assert set(cache.iterdir()) == {whole, staging} and (staging / "new").exists()
    assert invoke("cache", "remove", ID).stdout.count("Removed") == 2 and list(cache.iterdir()) == []


def test_repacked_weights_go_with_the_last_bundle_that_needs_them(cache, checkpoints, monkeypatch):
    monkeypatch.setattr(shared_weights, "LEAST_BYTES", 0)
    alone = cached(cache, ID)
    (cache / "weights" / "of another bundle").touch()
    of_target = set((cache / "weights").iterdir())
    drafted = cached(cache, ID, "--draft", checkpoints[1])
    assert len(of_target) == 2 and len(list((cache / "weights").iterdir())) == 3

    monkeypatch.setattr(library, "_library_digest", lambda: "of a later release")
    assert "of its repacked weights" in invoke("cache", "remove", drafted.name).stdout
    assert set((cache / "weights").iterdir()) == of_target
    invoke("cache", "remove", alone.name)
    assert [path.name for path in (cache / "weights").iterdir()] == ["of another bundle"]


def test_generator_opens_what_run_has_cached_without_the_exporter(cache):
    with pytest.raises(ForedraftError, match=f"`foredraft run {ID} Hello`"):
        Generator(ID)
    expected = json.loads(invoke("run", ID, "Hello", "--max-tokens", 8, "--json").stdout)["token_ids"]
    program = (
        f"import foredraft, sys; print(foredraft.Generator({ID!r}).generate({HELLO}, max_tokens=8).token_ids);"
        "print([name for name in sys.modules if name.startswith(('foredraft.exporter', 'huggingface_hub'))])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == f"{expected}\n[]\n"
    with pytest.raises(ForedraftError, match=f"cached for cuda.*`foredraft run {ID} Hello --backend cuda`"):
        Generator(ID, "cuda")


def test_a_path_wins_over_a_hub_id(cache, bundle, tmp_path, monkeypatch):
    cached(cache, ID)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ForedraftError, match=r"does not exist\. Name a folder"):
        Generator(tmp_path.joinpath(ID).relative_to(tmp_path))
    (tmp_path / ID).mkdir(parents=True)
    with pytest.raises(ForedraftError, match="is not a bundle"):
        Generator(ID)
    (tmp_path / ID).rmdir()
    bundle.rename(tmp_path / ID)
    assert opened(ID) == tmp_path / ID


def test_of_several_bundles_generator_takes_the_one_that_plain_run_would(cache, checkpoints, monkeypatch, caplog):
    monkeypatch.setattr(auto_export, "DEFAULT_CONTEXT", 64)
    monkeypatch.setattr("foredraft.exporter.export.DEFAULT_CONTEXT", 64)
    monkeypatch.setenv("FOREDRAFT_KERNELS", "off")
    plain = cached(cache, ID)
    long = cached(cache, ID, "--context", 300)
    drafted = cached(cache, ID, "--draft", checkpoints[1])
    old = as_of_an_earlier_release(plain, "model")
    assert (opened(ID), opened(ID, "cpu", context=64), opened(ID, context=200)) == (plain, plain, long)
    for gone, next_best in ((plain, long), (long, drafted), (drafted, old)):
        assert not caplog.records
        (gone / "tokenizer.json").unlink()
        assert opened(ID) == next_best
    assert "from another release" in caplog.text
