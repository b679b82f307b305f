"""Opening bundles: damaged, foreign, moved, or too large for the machine."""

import dataclasses
import errno
import hashlib
import json
import mmap
import random
import re
import socket
from contextlib import suppress
from types import SimpleNamespace

import psutil
import pytest

from foredraft import ForedraftError, Generator
from foredraft.engines.bundle import memory_plan
from foredraft.engines.bundle.reader import open_bundle
from foredraft.engines.ort import host_kv_cache
from foredraft.engines.registry import BACKENDS
from foredraft.runtime.diagnostics.bundle_report import inspect_bundle
from support import HELLO, edit_manifest, make_bundle, open_target

FILES = [
    "target.onnx",
    "target.weights",
    "target.reference.json",
    "draft.onnx",
    "draft.weights",
    "tokenizer.json",
    "chat_template.default.jinja",
]


def assert_refused(bundle, message):
    for opener in (Generator, inspect_bundle):
        with pytest.raises(ForedraftError, match=message):
            opener(bundle)


def test_the_manifest_is_version_6_with_a_checksum_for_every_file(bundle):
    manifest = json.loads((bundle / "manifest.json").read_text())
    assert manifest["format_version"] == 6
    assert {path.name for path in bundle.iterdir()} == {"manifest.json", *FILES}
    for name in FILES:
        data = (bundle / name).read_bytes()
        assert manifest["files"][name] == {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("fault", ["missing", "truncated", "damaged"])
def test_a_bad_file_is_named(bundle, name, fault):
    data = bytearray((bundle / name).read_bytes())
    (bundle / name).unlink()
    data[len(data) // 2] ^= 1
    if fault != "missing":
        (bundle / name).write_bytes(data[:-1] if fault == "truncated" else data)
    assert_refused(bundle, f"{name} is {fault}.*export it again")


@pytest.mark.parametrize("data", [b"", b'{"format": "foredraft-bu', b"[]", b"\xff\xfe{", b'{"name": "an app"}'])
def test_a_broken_manifest(bundle, data):
    (bundle / "manifest.json").write_bytes(data)
    assert_refused(bundle, "manifest.json is not a valid bundle manifest")


def test_no_flipped_bit_in_the_manifest_goes_unnoticed(bundle):
    data, intact = (bundle / "manifest.json").read_bytes(), open_bundle(bundle).manifest
    at_risk = [data.index(b'"checksum"') + 3, re.search(rb'"format_version": ', data).end()]
    for place in [*at_risk, *random.Random(0).sample(range(len(data)), 60)]:
        for bit in range(8):
            (bundle / "manifest.json").write_bytes(data[:place] + bytes([data[place] ^ 1 << bit]) + data[place + 1 :])
            with suppress(ForedraftError):
                assert open_bundle(bundle).manifest == intact  # white space for white space
    (bundle / "manifest.json").write_bytes(data.replace(b"\n", b"\r\n"))
    assert open_bundle(bundle).manifest == intact


def test_a_missing_manifest(bundle):
    (bundle / "manifest.json").unlink()
    assert_refused(bundle, "has no manifest.json")


def test_a_newer_format_is_named_whatever_else_it_changed(bundle):
    edit_manifest(bundle, format_version=7, target="moved", files=["a", "list"])
    assert_refused(bundle, "format version 7.*up to version 6.*Upgrade")


@pytest.mark.parametrize("name", ["../outside", "{absolute}", "a/../../outside", "..\\outside", "C:\\outside", "link"])
@pytest.mark.parametrize("listed", [True, False])
def test_a_path_that_leaves_the_bundle(bundle, name, listed):
    outside = (bundle / "tokenizer.json").rename(bundle.parent / "outside")
    (bundle / "link").symlink_to(outside)
    if name == "link" and not (bundle / "link").is_symlink():
        pytest.skip("Wine makes no links")
    name = name.format(absolute=outside)
    manifest = json.loads((bundle / "manifest.json").read_text())
    record = manifest["files"].pop("tokenizer.json")
    manifest["files"] |= {name: record} if listed else {}
    manifest["text"]["tokenizer"] = name
    edit_manifest(bundle, **manifest)
    assert_refused(bundle, f"{re.escape(repr(name))}, which leads outside")


@pytest.mark.parametrize("changes", [{"context": 4096}, {"layers": 1}, {"vocabulary": 9}, {"capacity": 0}], ids=str)
def test_an_edited_geometry(bundle, changes):
    target = json.loads((bundle / "manifest.json").read_text())["target"]
    edit_manifest(bundle, target=target | {"geometry": target["geometry"] | changes})
    assert_refused(bundle, "geometry")


def test_a_moved_read_only_bundle_under_an_awkward_path_works_offline(bundle, generator, tmp_path, monkeypatch):
    moved = bundle.rename(tmp_path / "můj model [1] 漢")
    for path in [*moved.iterdir(), moved]:
        path.chmod(0o555)
    stamps = {path: path.stat().st_mtime_ns for path in [*moved.iterdir(), moved]}  # root ignores the mode
    monkeypatch.setattr(socket, "socket", None)
    monkeypatch.chdir(tmp_path)
    with Generator(moved.name) as opened:
        monkeypatch.chdir("/")
        assert opened.generate(HELLO, max_tokens=9).text == generator.generate(HELLO, max_tokens=9).text
    assert {path: path.stat().st_mtime_ns for path in [*moved.iterdir(), moved]} == stamps
    moved.chmod(0o755)


def test_a_version_1_manifest_needs_no_key_that_came_with_version_2(bundle, generator):
    manifest = json.loads((bundle / "manifest.json").read_text())
    del manifest["target"]["reference"]
    manifest["format_version"] = 1
    for role in ("target", "draft"):
        del manifest[role]["activations"], manifest[role]["geometry"]["in_cpu_dialect"]
        assert len(manifest[role]) == 9 and len(manifest[role]["geometry"]) == 8
    edit_manifest(bundle, **manifest)
    assert inspect_bundle(bundle).backends["cpu"].available
    with Generator(bundle) as opened:
        assert opened.generate(HELLO, max_tokens=9).text == generator.generate(HELLO, max_tokens=9).text


def test_the_planned_cache_is_the_one_allocated(bundles, standard_operators):
    plan = memory_plan.plan_memory(open_bundle(bundles["int8"]).manifest)["target"]
    assert plan.cache == sum(tensor.nbytes for tensor in open_target(bundles["int8"]).caches[0].tensors)


def test_a_bundle_that_does_not_fit_is_refused_with_a_context_that_does(bundle, checkpoints, tmp_path, monkeypatch):
    free = inspect_bundle(bundle).memory_total - 200_000
    monkeypatch.setitem(BACKENDS, "cpu", dataclasses.replace(BACKENDS["cpu"], free_memory=lambda: free))
    with pytest.raises(
        ForedraftError, match=r"target: \d+ kB of weights, \d+ kB of cache, \d+ kB of activations; draft: .* is free"
    ) as error:
        Generator(bundle)
    assert inspect_bundle(bundle).backends["cpu"].reason == str(error.value)
    context = int(re.search(r"--context (\d+)", str(error.value))[1])
    Generator(make_bundle(tmp_path / "shorter", *checkpoints, context=context)).close()
    Generator(bundle, context=context).close()
    with pytest.raises(ForedraftError, match=f"--context {context}"):
        Generator(bundle, context=384)
    free = 1000
    with pytest.raises(ForedraftError, match="no context fits"):
        Generator(bundle)


def test_a_cache_that_the_system_refuses(bundle, monkeypatch):
    def refuse(*arguments, **keywords):
        raise OSError(errno.ENOMEM, "Cannot allocate memory")

    monkeypatch.setattr(host_kv_cache, "mmap", SimpleNamespace(mmap=refuse, ACCESS_COPY=mmap.ACCESS_COPY))
    with pytest.raises(ForedraftError, match="smaller `--context`"):
        Generator(bundle)


@pytest.mark.parametrize(("limit", "expected"), [("max\n", 2048000), ("1000000\n", 1000000)])
def test_free_memory_respects_a_containers_limit(tmp_path, monkeypatch, limit, expected):
    (tmp_path / "limit").write_text(limit)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=9000000, available=2048000))
    monkeypatch.setattr(memory_plan, "_CONTAINER_LIMITS", (tmp_path / "limit", tmp_path / "absent"))
    assert memory_plan.free_host_memory() == expected
