"""The stand-ins themselves: they catch each mistake that they claim to, and use the real bindings' names."""

import json
import shutil
import subprocess
import sys

import pytest

from foredraft import ForedraftError, Generator
from foredraft.engines import cuda
from foredraft.engines.cuda import Device
from foredraft.engines.gpu import row_mover
from foredraft.engines.trt import backend as trt_backend
from foredraft.engines.trt.buckets import profile_for
from foredraft.engines.trt.build import build_engines
from foredraft.engines.trt.engine import Engine
from placeholder_libraries import write_placeholders
from support import target_of

PROMPT = list(range(3, 43))
MEMBERS = (
    "import json, {0} as trt; kinds = {{n: dir(c) for n, c in vars(trt).items() if isinstance(c, type)}}; "
    "print(json.dumps(kinds | {{'module': dir(trt)}}))"
)


def edited_binding(edit):
    def mistake(monkeypatch):
        bind = Engine.set_tensors

        def wrong(self, context, shapes, addresses):
            if shapes:
                edit(shapes, addresses)
            bind(self, context, shapes, addresses)

        monkeypatch.setattr(Engine, "set_tensors", wrong)

    return mistake


def replaced(owner, name, value):
    return lambda monkeypatch: monkeypatch.setattr(owner, name, value)


def one_context_for_every_graph(monkeypatch):
    add, made = Engine.add_context, {}

    def shared(self, bucket, captured):
        return made.setdefault((self, profile_for(self.geometry, bucket), captured), add(self, bucket, captured))

    monkeypatch.setattr(Engine, "add_context", shared)


def no_first_run(monkeypatch):
    def capturing(self, bound):
        assert self._device.capture(lambda: self._contexts.enqueue(bound)), "the capture failed"

    monkeypatch.setattr(trt_backend.TensorRtBackend, "_rehearsed", capturing)


MISTAKES = {
    "outside profile": edited_binding(lambda shapes, _: shapes.update(tokens=(1, 257))),
    "not aligned": replaced(cuda, "_ALIGNMENT", 128),
    "not set.*logit_sums": edited_binding(lambda _, addresses: addresses.pop("logit_sums")),
    "not set.*tree_mask": edited_binding(lambda shapes, _: shapes.pop("tree_mask")),
    "aliased output": edited_binding(lambda _, at: at.update({"present.0.key": at["past.1.key"]})),
    "overlap": edited_binding(lambda _, at: at.update(top_ids=at["top_logits"])),
    "in no device allocation": edited_binding(lambda _, at: at.update(logits=256)),
    "logits are not finite": replaced(Device, "synchronize", lambda self: None),  # the read came too early
    "not finite.*bf16": replaced(Device, "zero", lambda self, address, size: None),
    "changed or freed under its CUDA graph": one_context_for_every_graph,
    "the capture failed": no_first_run,
    "INVALID_CONTEXT": replaced(Device, "__enter__", lambda self: self),
}


@pytest.mark.parametrize("caught_as", MISTAKES)
def test_a_mistake_is_caught(stand_in, built_bundles, monkeypatch, caught_as):
    world = stand_in()
    bundle = built_bundles()
    Generator(bundle).close()  # or the engines' trial would be the one to meet the mistake
    MISTAKES[caught_as](monkeypatch)
    with pytest.raises((AssertionError, ForedraftError), match=caught_as), Generator(bundle) as generator:
        try:
            generator.generate(PROMPT, max_tokens=20, draft_tokens=3)
        finally:
            world.driver.queue.clear()


@pytest.mark.parametrize(
    ("right", "wrong", "caught_as"),
    [
        ("%index, 4, %base", "%index, 2, %base", "misaligned"),
        ("%tid.x", "%tid.y", "two threads"),
        ("[move+8]", "[move]", "in no device allocation"),
    ],
)
def test_a_mistake_in_the_kernel_is_caught(stand_in, built_bundles, monkeypatch, right, wrong, caught_as):
    stand_in()
    Generator(built_bundles()).close()
    monkeypatch.setattr(row_mover, "PTX", row_mover.PTX.replace(right.encode(), wrong.encode()))
    with pytest.raises(AssertionError, match=caught_as), Generator(built_bundles()) as generator:
        target_of(generator).commit(0, 0, [1])


@pytest.mark.install
def test_nvidias_assembler_takes_the_kernel(tmp_path):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--target", tmp_path]
    subprocess.run([*pip, "nvidia-cuda-nvcc-cu12==12.9.*"], check=True, capture_output=True)
    (tmp_path / "kernel.ptx").write_bytes(row_mover.PTX)
    for sm in (75, 87, 90, 120):
        subprocess.run([next(tmp_path.glob("**/ptxas")), f"-arch=sm_{sm}", "kernel.ptx"], cwd=tmp_path, check=True)


def test_pinned_memory_written_before_a_synchronize_is_caught(stand_in):
    stand_in()
    with Device() as device:
        pinned = device.allocate_pinned(8)
        device.upload(device.allocate(8), pinned)
        pinned[0] = 1
        with pytest.raises(AssertionError, match="written before a synchronize"):
            device.synchronize()


def members_used(world, bundle, tmp_path):
    bundle = shutil.copytree(bundle, tmp_path / "bundle")
    build_engines(bundle)
    for _ in range(2):
        with Generator(bundle) as generator:
            generator.generate(PROMPT, max_tokens=6, draft_tokens=2)
    assert len(world.touched) > 30
    return world.touched


def missing_from(members, used):
    return sorted((kind, name) for kind, name in used if name not in members.get(kind, ()))


@pytest.mark.slow
def test_every_member_used_is_in_tensorrt_rtx(stand_in, gpu_bundles, tmp_path):
    members = json.loads(subprocess.check_output([sys.executable, "-c", MEMBERS.format("tensorrt_rtx")]))
    assert missing_from(members, members_used(stand_in(), gpu_bundles("tensorrt", "fp16"), tmp_path)) == []


@pytest.mark.install
@pytest.mark.parametrize(
    ("version", "backend"),
    [
        ("10.3.0", "tensorrt-legacy"),
        ("10.13.3.9", "tensorrt-legacy"),
        ("10.15.1.29", "tensorrt"),
        ("11.4.0.106", "tensorrt"),
    ],
)
def test_every_member_used_is_in_classic_tensorrt(stand_in, gpu_bundles, tmp_path, version, backend):
    """Its bindings are small, and load without its libraries."""
    packages = tmp_path / "packages"
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", packages]
    subprocess.run([*pip, f"tensorrt-cu12-bindings=={version}"], check=True, capture_output=True)
    libraries = write_placeholders(tmp_path / "libraries", packages.glob("*/tensorrt.so"))
    environment = {"PYTHONPATH": str(packages), "LD_LIBRARY_PATH": str(libraries)}
    members = json.loads(
        subprocess.check_output([sys.executable, "-c", MEMBERS.format("tensorrt_bindings")], env=environment)
    )
    assert missing_from(members, members_used(stand_in(version), gpu_bundles(backend, "fp16"), tmp_path)) == []
