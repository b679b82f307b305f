"""Whatever happens to an open bundle's files, it gives the old model's answer or an error."""

import os
import shutil
from pathlib import Path

import pytest

from foredraft import ForedraftError, Generator
from foredraft.engines.kernels import shared_weights
from foredraft.engines.ort import cpu_sessions
from foredraft.runtime import pipeline
from support import ON_WINDOWS, together

CALLS = [([5, 6, 7], {"max_tokens": 8, "draft_tokens": 2}), ([9, 8], {"max_tokens": 8, "draft_tokens": 2})]


def answers(generator):
    return [result.token_ids for result in together(generator, CALLS)]


def overwrite(path, keeps_time=False):
    before = path.stat()
    with path.open("r+b") as file:
        file.write(bytes(before.st_size))
    if keeps_time:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def replace_folder(bundle):
    shutil.copytree(bundle.rename(bundle.with_name("old")), bundle)
    shutil.rmtree(bundle.with_name("old"))
    for path in bundle.iterdir():
        overwrite(path)


IN_PLACE = {
    "overwritten": lambda bundle: [overwrite(path) for path in bundle.iterdir()],
    "overwritten, with the times kept": lambda bundle: [overwrite(path, True) for path in bundle.iterdir()],
    "truncated": lambda bundle: [os.truncate(path, 0) for path in bundle.iterdir()],
}
HARMLESS = {
    "replaced": replace_folder,
    "deleted": shutil.rmtree,
    "made read-only": lambda bundle: [path.chmod(0o444) for path in bundle.iterdir()],
}


@pytest.fixture(params=["int6", "int6, shared", "fp32", "int6 on standard operators", "fp32 with little memory"])
def copy(request, bundles, tmp_path, monkeypatch):
    if "standard" in request.param:
        request.getfixturevalue("standard_operators")
    if "shared" in request.param:
        monkeypatch.setattr(shared_weights, "LEAST_BYTES", 0)
    if "little" in request.param:
        monkeypatch.setattr(cpu_sessions, "free_host_memory", lambda: 0)
    return shutil.copytree(bundles[request.param[:4]], tmp_path / "bundle")


@pytest.mark.parametrize("change", [*IN_PLACE, *HARMLESS])
def test_the_old_model_answers(copy, change):
    with Generator(copy, threads=1) as used, Generator(copy, threads=1) as unused:
        expected = answers(used)
        maps = Path("/proc/self/maps")
        assert not maps.exists() or str(copy) not in maps.read_text()
        (IN_PLACE | HARMLESS)[change](copy)
        assert answers(used) == answers(unused) == expected


@pytest.mark.parametrize("change", [*IN_PLACE, *HARMLESS])
def test_a_table_that_stays_on_disk_is_the_old_one_or_an_error(family_bundles, tmp_path, change):
    if ON_WINDOWS and change in ("replaced", "deleted"):
        pytest.skip("Windows keeps a folder in which a file is open")
    bundle = shutil.copytree(family_bundles("gemma4_text"), tmp_path / "bundle")
    with Generator(bundle, threads=1) as generator:
        expected = generator.generate([5, 6], max_tokens=4).token_ids
        (IN_PLACE | HARMLESS)[change](bundle)
        if change in HARMLESS:
            assert generator.generate([5, 6], max_tokens=4).token_ids == expected
        else:
            with pytest.raises(ForedraftError, match=r"target\.table was changed.*Load the bundle again"):
                generator.generate([5, 6], max_tokens=4)


def test_on_a_gpu_no_file_stays_mapped(software_webgpu, gpu_bundles, tmp_path):
    bundle = shutil.copytree(gpu_bundles("webgpu", "int8"), tmp_path / "bundle")
    with Generator(bundle, max_batch=2) as generator:
        expected = answers(generator)
        IN_PLACE["overwritten"](bundle)
        assert answers(generator) == expected and str(bundle) not in Path("/proc/self/maps").read_text()


def test_a_bundle_that_is_replaced_while_it_loads_is_refused(bundle, monkeypatch):
    """After its checksums have passed, so that it would get another model's files."""
    assemble = pipeline.assemble

    def late(*arguments):
        (bundle / "chat_template.default.jinja").write_text("another model's")
        return assemble(*arguments)

    monkeypatch.setattr(pipeline, "assemble", late)
    with pytest.raises(ForedraftError, match=r"chat_template\.default\.jinja was changed"):
        Generator(bundle)
