"""onnxruntime-genai, in a worker process."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from contender import Contender, Run, multiplied_bytes, peak_bytes

NAME = "genai"
PLAIN = {bits: [{"format": f"int{bits}-block{block}"} for block in (32, 128)] for bits in (8, 4)}


def speculative(bits: int) -> list[dict[str, object]]:
    drafted = [{"draft": f"int{bits}-block32", "max_draft_tokens": length} for length in (1, 2, 3, 5)]
    return drafted + [{"ngram_size": 3, "max_draft_tokens": length} for length in (3, 7)]


@contextmanager
def start(home: Path, setting: dict[str, object], name: str, bits: int, threads: int) -> Iterator[Contender]:
    options = {key: value for key, value in setting.items() if key not in ("format", "draft")}
    target = home / f"target-{setting['format']}"
    with tempfile.TemporaryDirectory(dir=home) as folder:
        config = _link(target, Path(folder, "target"), threads)
        if "draft" in setting:
            draft = _link(home / f"draft-{setting['draft']}", Path(folder, "draft"), threads)
            config["model"]["draft"] = draft["model"]["decoder"]
            for part in ("decoder", "draft"):  # or each model's threads spin against the other's
                config["model"][part]["session_options"]["session.force_spinning_stop"] = "1"
        Path(folder, "genai_config.json").write_text(json.dumps(config))
        command = [home / "env/bin/python", Path(__file__).with_name("genai_worker.py"), folder, json.dumps(options)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as worker:

            def answer(ids: list[int], max_tokens: int) -> Run:
                print(json.dumps({"ids": ids, "max_tokens": max_tokens}), file=worker.stdin, flush=True)
                if not (line := worker.stdout.readline()):
                    sys.exit(f"{name} stopped, with the message above.")
                return Run(len(ids), **json.loads(line), peak_bytes=peak_bytes(worker.pid))

            yield Contender(name, answer, multiplied_bytes(target / "model.onnx"), bits)


def _link(exported: Path, place: Path, threads: int) -> dict:
    """Hard links, since onnxruntime refuses weights that lie outside the model's folder. Returns its config."""
    place.mkdir()
    for file in exported.glob("model.onnx*"):
        os.link(file, place / file.name)
    config = json.loads((exported / "genai_config.json").read_text())
    decoder = config["model"]["decoder"]
    decoder["filename"] = f"{place.name}/model.onnx"
    decoder["session_options"]["intra_op_num_threads"] = threads
    return config
