"""The table that export has a target fill from its own text."""

import math
import random
from types import SimpleNamespace

import psutil
import pytest

from foredraft import Generator
from foredraft.engines.bundle.reader import open_bundle
from foredraft.exporter import warming
from foredraft.exporter.export import export
from foredraft.exporter.settings import ExportSettings
from foredraft.runtime.results import TokenLogprob
from support import HELLO, VOCABULARY, invoke


@pytest.fixture(autouse=True)
def tiny_models_warm(monkeypatch, unchecked_export):
    monkeypatch.setattr(warming, "_LEAST_VOCABULARY", VOCABULARY)
    monkeypatch.setattr(warming, "_CONVERSATIONS", 6)


def exported(destination, target, same_target=None, **settings):
    """The bundle, its table if it has one, and the notes."""
    notes = []
    export(ExportSettings(str(target), **settings), destination, announce=notes.append, same_target=same_target)
    bundle = open_bundle(destination)
    assert {path.name for path in destination.iterdir()} == {"manifest.json", *bundle.manifest.files}
    return bundle, bundle.manifest.warm_table and bundle.read_text(bundle.manifest.warm_table), notes


def test_a_first_request_takes_fewer_steps_to_the_same_text(checkpoints, tmp_path):
    results = []
    for flag in ("--no-warm", "--warm"):
        invoke("export", checkpoints[0], "--precision", "int8", flag, "-o", tmp_path / flag)
        with Generator(tmp_path / flag, threads=1) as generator:
            results.append(generator.generate(HELLO, max_tokens=40, speculate="recycle", draft_tokens=15))
    cold, warm = results
    assert warm.token_ids == cold.token_ids and warm.stats.target_steps < cold.stats.target_steps
    assert open_bundle(tmp_path / "--no-warm").manifest.warm_table is None


def test_a_target_gets_one_table_on_any_backend_and_with_any_draft(checkpoints, tmp_path, monkeypatch):
    target, draft = checkpoints
    alone, table, notes = exported(tmp_path / "alone", target, precision="int8")
    assert table and notes == [] and not any((tmp_path / "cache").rglob("*"))
    monkeypatch.setattr(warming, "_AT_ONCE", 2)
    for_a_gpu, same, _ = exported(tmp_path / "gpu", target, draft=str(draft), backend="tensorrt")
    assert same == table and for_a_gpu.manifest.warm_table in for_a_gpu.manifest.for_shipping().files
    monkeypatch.delattr(warming, "_own_text")
    assert exported(tmp_path / "lent", target, alone, draft=str(draft), precision="int8")[1] == table


@pytest.mark.parametrize("lacking", ["kernels", "memory", "address space"])
def test_where_the_target_cannot_run_the_export_succeeds_and_says_so(checkpoints, tmp_path, monkeypatch, lacking):
    def out_of_memory(*arguments):
        raise MemoryError

    with monkeypatch.context() as patch:
        if lacking == "kernels":
            patch.setenv("FOREDRAFT_KERNELS", "off")
        elif lacking == "memory":
            patch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=1000, available=1000, wired=0))
        else:
            patch.setattr(warming, "_converse", out_of_memory)
        bundle, table, (note,) = exported(tmp_path / "bundle", checkpoints[0], precision="int8")
    assert table is None and "could not warm its drafts" in note and lacking.replace("address space", "memory") in note
    with Generator(bundle.folder, threads=1) as generator:
        assert generator.generate(HELLO, max_tokens=3).stats.new_tokens == 3


def test_an_entry_is_the_mean_of_its_sightings_and_of_the_shorter_context():
    def seen(before, probs):
        return before, TokenLogprob(0, 0.0, [(token, math.log(prob)) for token, prob in probs.items()])

    entries = warming.entries_of([seen((1, 2), {7: 0.9, 8: 0.1}), seen((3, 4), {8: 0.7, 9: 0.01})])
    table = {each.context: dict(zip(each.tokens, map(math.exp, each.logprobs), strict=True)) for each in entries}
    assert table.keys() == {(), (2,), (4,), (1, 2), (3, 4)}
    assert table[()] == pytest.approx({7: 0.45, 8: 0.4}, rel=0.01)
    assert table[2,] == pytest.approx({7: 0.675, 8: 0.25}, rel=0.01)
    assert table[1, 2] == pytest.approx({7: 0.7875, 8: 0.175}, rel=0.01)


@pytest.mark.parametrize("seed", range(5))
def test_every_entry_is_part_of_a_distribution_with_the_likeliest_first(seed):
    chance = random.Random(seed)
    seen = []
    for _ in range(200):
        weights = {token: chance.random() ** 4 + 1e-9 for token in chance.sample(range(30), 6)}
        top = [(token, math.log(weight / sum(weights.values()))) for token, weight in weights.items()]
        seen.append((tuple(chance.choices(range(9), k=chance.randint(1, 2))), TokenLogprob(0, 0.0, top)))
    for entry in warming.entries_of(seen):
        assert entry.logprobs == sorted(entry.logprobs, reverse=True) and sum(map(math.exp, entry.logprobs)) <= 1.01
