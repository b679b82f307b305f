"""A round is one prompt, answered by every contender in turn, so that all meet the same state of the machine."""

import dataclasses
import json
import time
from pathlib import Path

from contender import Contender, Run

Round = dict[str, Run]  # by contender


def warm_up(contenders: list[Contender], prompt: list[int]) -> None:
    for contender in contenders:
        contender.answer(prompt[-16:], 4)  # the first passes allocate, and touch the weights


def play_round(contenders: list[Contender], prompt: list[int], max_tokens: int, turn: int) -> Round:
    first, runs = turn % len(contenders), {}
    for contender in contenders[first:] + contenders[:first]:
        time.sleep(0.2)  # lets the last engine's threads stop spinning
        runs[contender.name] = contender.answer(prompt, max_tokens)
    return {contender.name: runs[contender.name] for contender in contenders}


class Record:
    """Finished rounds, a JSON line each, from which an interrupted run goes on."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self.rounds: dict[str, Round] = {}
        for line in path.read_text().splitlines(keepends=True) if path and path.exists() else []:
            if line.endswith("}]\n"):  # else its writer was stopped
                key, runs = json.loads(line)
                self.rounds[key] = {name: Run(**run) for name, run in runs.items()}

    def add(self, key: str, runs: Round) -> None:
        self.rounds[key] = runs
        if self._path:
            with self._path.open("a") as file:
                file.write(f"\n{json.dumps([key, runs], default=dataclasses.asdict)}\n")
