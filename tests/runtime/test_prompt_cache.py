"""`prompt_cache` keeps prefixes across restarts, and the answer is always that of a cold call."""

import json
import os
import stat

import numpy as np
import pytest

from families import from_config, tiny_config
from foredraft import ForedraftError, Generator
from foredraft.engines.bundle.paging import PAGE
from support import ON_WINDOWS, VOCABULARY, invoke, make_bundle, posix_only, save_checkpoint

IDS = np.random.default_rng(0).integers(3, VOCABULARY, size=900).tolist()
DOCUMENT = IDS[:280]
OPTIONS = {"max_tokens": 5, "logprobs": 1}


def restarted(bundle, folder, prompt=DOCUMENT, size=None, **options):
    """The tokens that a new generator reuses. Its answer must be that of one with no cache."""
    with Generator(bundle, threads=1) as generator:
        expected = generator.generate(prompt, **OPTIONS)
    with Generator(bundle, threads=1, prompt_cache=folder, prompt_cache_bytes=size) as generator:
        result = generator.generate(prompt, **OPTIONS, **options)
    assert result.token_ids == expected.token_ids
    assert [entry.logprob for entry in result.logprobs] == pytest.approx(
        [entry.logprob for entry in expected.logprobs], abs=1e-4 * ("fp32" in str(bundle))
    )
    return result.stats.reused_tokens


def files_in(folder):
    """The one that was used last comes first."""
    return sorted(folder.glob("*/*"), key=lambda path: -path.stat().st_mtime_ns)


@pytest.mark.parametrize("precision", ["int6", "fp32"])
def test_whole_pages_are_reused_after_a_restart_and_prompts_share_their_files(bundles, tmp_path, precision):
    assert [restarted(bundles[precision], tmp_path) for _ in range(2)] == [0, 4 * PAGE]
    assert restarted(bundles[precision], tmp_path, DOCUMENT[:150] + IDS[400:500]) == 2 * PAGE
    assert len(files_in(tmp_path)) == 4 + 1
    if ON_WINDOWS:  # where a file has its folder's permissions
        return
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob("foredraft-prompts/*")} == {0o600}
    assert stat.S_IMODE((tmp_path / "foredraft-prompts").stat().st_mode) == 0o700


@pytest.mark.matrix(quick="kernels")
@pytest.mark.parametrize("operators", ["kernels", "standard"])
@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2", "gemma4_text", "mistral"])
def test_a_recurrent_state_or_a_window_is_kept_too(tmp_path, request, family, operators):
    if operators == "standard":
        request.getfixturevalue("standard_operators")
    model = from_config(tiny_config(family, max_position_embeddings=2048))
    bundle, folder = (
        make_bundle(tmp_path / "out", save_checkpoint(tmp_path / "in", model), None, "int8"),
        tmp_path / "p",
    )
    assert [restarted(bundle, folder, IDS[:720]) for _ in range(2)] == [0, 11 * PAGE]
    questions = [IDS[:400] + IDS[first : first + 90] for first in (730, 810)]
    assert [restarted(bundle, folder, prompt) for prompt in questions] == [0, 6 * PAGE]  # once two have parted there
    for path in folder.glob("*/*.state"):
        path.write_bytes(path.read_bytes()[:-1])
    assert [restarted(bundle, folder, IDS[:720]) for _ in range(2)] == [0, 11 * PAGE]


def test_on_the_cuda_kernels(cuda_kernels, gpu_bundles, tmp_path):
    assert [restarted(gpu_bundles("cuda", "int8"), tmp_path / "p", IDS[:70], speculate="off") for _ in range(2)] == [
        0,
        PAGE,
    ]


@pytest.mark.parametrize("fault", ["flipped", "truncated", "empty", "another page", "deleted"])
def test_a_damaged_page_and_all_after_it_are_computed_again(bundles, tmp_path, fault):
    restarted(bundles["int6"], tmp_path)
    first, _, third, _ = files_in(tmp_path)
    whole = third.read_bytes()
    flipped = bytes([whole[0] ^ 1]) + whole[1:]
    third.write_bytes(
        {"flipped": flipped, "truncated": whole[:-64], "another page": first.read_bytes()}.get(fault, b"")
    )
    if fault == "deleted":
        third.unlink()
    assert [restarted(bundles["int6"], tmp_path) for _ in range(2)] == [2 * PAGE, 4 * PAGE]


def test_no_other_scope_bundle_or_kind_of_operator_finds_it(bundles, tmp_path, request):
    assert [restarted(bundles["int6"], tmp_path, cache_salt=salt) for salt in ("a", "b", None, "a")] == [0, 0, 0, 256]
    assert restarted(bundles["int8"], tmp_path) == 0
    request.getfixturevalue("standard_operators")
    assert restarted(bundles["int6"], tmp_path) == 0


def test_the_folder_stays_within_its_size_and_loses_the_oldest_ends_first(bundles, tmp_path):
    (tmp_path / "notes.txt").write_text("the user's")
    restarted(bundles["int6"], tmp_path)
    size = int(6.5 * files_in(tmp_path)[0].stat().st_size)
    assert restarted(bundles["int6"], tmp_path, IDS[300:580], size) == 0
    assert sum(path.stat().st_size for path in files_in(tmp_path)) <= size
    assert restarted(bundles["int6"], tmp_path, size=size) == 2 * PAGE
    assert restarted(bundles["int6"], tmp_path, size=1) == 0 and not files_in(tmp_path)
    assert (tmp_path / "notes.txt").read_text() == "the user's"


def test_a_folder_that_goes_away_costs_one_warning_and_no_answer(bundles, tmp_path, caplog):
    with Generator(bundles["int6"], threads=1, prompt_cache=tmp_path) as generator:
        (tmp_path / "foredraft-prompts").rmdir()
        assert len(generator.generate(DOCUMENT, max_tokens=3).token_ids) == 3
    assert caplog.text.count("Cannot keep a prompt") == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prompt_cache": True}, "path of a folder"),
        ({"prompt_cache": ""}, "path of a folder"),
        ({"prompt_cache": os.devnull}, "Cannot keep prompts in"),
        ({"prompt_cache": "a\0"}, "Cannot keep prompts in"),
        ({"prompt_cache_bytes": 0}, "prompt_cache_bytes=0"),
    ],
)
def test_bad_settings(bundles, settings, message):
    with pytest.raises(ForedraftError, match=message):
        Generator(bundles["int6"], **settings)


@posix_only
def test_another_user_s_folder_and_a_backend_without_pages_are_refused(
    bundles, gpu_bundles, stand_in_cuda, tmp_path, monkeypatch
):
    with pytest.raises(ForedraftError, match="`prompt_cache` works on `cpu`"):
        Generator(gpu_bundles("cuda", "fp32"), prompt_cache=tmp_path)
    monkeypatch.setattr(os, "geteuid", lambda: 54321)
    with pytest.raises(ForedraftError, match="belongs to another user"):
        Generator(bundles["int6"], prompt_cache=tmp_path)


def test_run_takes_it(bundles, tmp_path):
    flags = ("--raw", "--json", "--max-tokens", 2, "--prompt-cache", tmp_path, "--prompt-cache-size", "1GB")
    results = [json.loads(invoke("run", bundles["int6"], "xyz " * 40, *flags).stdout) for _ in range(2)]
    assert [result["stats"]["reused_tokens"] for result in results] == [0, 2 * PAGE]
