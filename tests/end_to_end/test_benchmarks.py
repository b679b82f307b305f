"""The arithmetic and the bookkeeping of the speed benchmark. No time is asserted."""

import importlib
import subprocess
import sys

import pytest

from support import CHECKOUT

BENCHMARKS = CHECKOUT / "benchmarks"


@pytest.mark.slow
def test_a_run_goes_on_after_its_last_whole_round(bundles, tmp_path):
    record = tmp_path / "rounds.jsonl"
    command = [sys.executable, BENCHMARKS / "speed.py", bundles["int8"], "--prompts", tmp_path / "questions.jsonl"]
    command += ["--skip", "0", "--max-tokens", "20", "--settings", "auto,lookup:3", "--record", record]
    command += ["--beside", bundles["int4"]]
    (tmp_path / "questions.jsonl").write_text("".join(f'{{"category": "qa", "turns": ["{q}"]}}\n' for q in "ab"))
    assert "changed the tokens of 0 of our 2 answers" in subprocess.check_output(command, text=True)
    first, second = filter(None, record.read_text().splitlines())
    record.write_text(f"{first}\n{second[:50]}")
    assert "| int4 lookup:3 |" in subprocess.check_output(command, text=True)
    kept, cut, again = filter(None, record.read_text().splitlines())
    assert (kept, cut, again[:50]) == (first, second[:50], second[:50]) and again != second


def test_ratios_are_geometric_means_against_the_best_peer(monkeypatch, capsys):
    monkeypatch.syspath_prepend(BENCHMARKS)
    contender, report = map(importlib.import_module, ("contender", "report"))
    bits = {"off": None, "auto": None, "slow plain": 8, "fast": 8}

    def task(*rates):
        return [
            [{name: contender.Run(50, [0] * 11, 1.0, 10 / rate, 0) for name, rate in zip(bits, rates, strict=True)}]
        ]

    contenders = [contender.Contender(name, None, 10**9, peer_bits) for name, peer_bits in bits.items()]
    report.print_report({"qa": task(10, 10, 9, 20), "rag": task(10, 40, 11, 5)}, contenders, bandwidth=2e10)
    rows = {line.split(" | ")[0]: line.split(" | ")[1:] for line in capsys.readouterr().out.splitlines()}
    assert rows["| auto"][0] == "2.00x (1.00 to 4.00)"
    assert rows["| Decode"] == ["fast", "1.00x (0.50 to 2.00)", "2.00x (0.50 to 8.00) |"]
    assert rows["| Plain decode"] == ["slow plain", "1.01x (0.91 to 1.11)", "2.01x (1.11 to 3.64) |"]
    assert float(rows["| off"][-1].strip(" |")) == pytest.approx(0.1 / 0.05)
