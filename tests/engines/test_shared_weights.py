"""Processes map one file of packed weights, and no fault of that file reaches an answer."""

import os
import shutil
import stat
from contextlib import nullcontext

import numpy as np
import psutil
import pytest

from foredraft import ForedraftError, Generator
from foredraft.engines.kernels import library, shared_weights
from support import ON_WINDOWS

IDS = list(range(5, 25))


@pytest.fixture
def files(monkeypatch, tmp_path):
    """Lists those in the cache folder, where even a tiny model's weights now go."""
    monkeypatch.setattr(shared_weights, "LEAST_BYTES", 0)
    return lambda: sorted((tmp_path / "cache" / "weights").glob("*"), key=lambda path: path.stat().st_size)


def is_mapped(file):
    return any(file.name in region.path for region in psutil.Process().memory_maps())


def logits_of(bundle):
    with Generator(bundle, threads=1) as generator:
        return generator.logits(IDS)


@pytest.mark.parametrize(("family", "precision"), [("llama", "int6"), ("gpt2", "int8"), ("qwen3_5_moe_text", "int4")])
def test_a_later_load_maps_the_file_and_packs_nothing(family_bundles, request, monkeypatch, family, precision):
    bundle = family_bundles(family, "cpu", precision)
    private = logits_of(bundle)
    files = request.getfixturevalue("files")
    assert np.array_equal(logits_of(bundle), private)
    (file,) = files()
    assert ON_WINDOWS or stat.S_IMODE(file.stat().st_mode) == 0o600
    monkeypatch.setattr(shared_weights.SharedWeights, "watching", None)
    with Generator(bundle, threads=1) as generator:
        assert is_mapped(file)
        with pytest.raises(PermissionError) if ON_WINDOWS else nullcontext():
            file.unlink()
        assert np.array_equal(generator.logits(IDS), private)
    assert not is_mapped(file)


def test_each_variant_of_the_kernels_has_files_of_its_own(bundles, files, monkeypatch):
    expected = logits_of(bundles["int6"])
    monkeypatch.setenv(library.VARIABLE, "scalar")
    assert np.array_equal(logits_of(bundles["int6"]), expected) and len(files()) == 4


@pytest.mark.parametrize("fault", ["embedding", "matrix", "index", "trailer", "truncated", "empty", "swapped"])
def test_a_damaged_file_is_written_again(bundles, files, fault):
    expected = logits_of(bundles["int6"])
    whole = {path: path.read_bytes() for path in files()}
    for path, other in zip(whole, reversed(whole.values()), strict=True):
        content = bytearray(whole[path])
        if index := {"embedding": 700, "matrix": (2 << 20) + 5, "index": -20, "trailer": -6}.get(fault):
            content[index] ^= 0x41
        path.write_bytes({"truncated": content[:-9999], "empty": b"", "swapped": other}.get(fault, content))
    assert np.array_equal(logits_of(bundles["int6"]), expected)
    assert {path: path.read_bytes() for path in files()} == whole


def test_a_damaged_bundle_is_refused_and_leaves_no_file_for_the_whole_one(bundles, files, tmp_path):
    copy = shutil.copytree(bundles["int6"], tmp_path / "bundle")
    os.truncate(copy / "target.weights", 0)
    os.truncate(copy / "target.weights", (bundles["int6"] / "target.weights").stat().st_size)
    for count in (1, 2):  # the draft's alone, and then with the whole bundle's target
        with pytest.raises(ForedraftError, match=r"target\.weights is damaged"):
            Generator(copy)
        assert len(files()) == count
        logits_of(bundles["int6"])


def test_with_no_room_or_no_cache_folder_the_weights_are_private(bundles, files, monkeypatch, tmp_path):
    expected = logits_of(bundles["int6"])
    shutil.rmtree(tmp_path / "cache")
    monkeypatch.setattr(shared_weights, "_MOST_BYTES", 1000)
    assert np.array_equal(logits_of(bundles["int6"]), expected) and not files()
    monkeypatch.setenv("FOREDRAFT_CACHE", os.devnull)
    assert np.array_equal(logits_of(bundles["int6"]), expected)
