"""Peak memory of exporting each checkpoint or adapter, beside its size and its largest tensor's. Linux only.

With `--deepen`, each is also exported with its layers repeated: a model that much larger, of the same tensors.
"""

import argparse
import json
import math
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches safetensors bfloat16)
from footprint import peak_megabytes
from report import print_table
from safetensors import safe_open
from safetensors.numpy import save_file
from workload import DRAFT, TARGET

from foredraft.exporter.checkpoint.reader import Checkpoint
from foredraft.exporter.refusals import open_checkpoint

_LAYER = re.compile(r"(?<=\.layers\.)\d+")


def tensor_megabytes(checkpoint: Checkpoint) -> Iterator[float]:
    for path in checkpoint.weight_files():
        with safe_open(path, "numpy") as file:
            for header in map(file.get_slice, file.keys()):
                yield math.prod(header.get_shape()) * int(re.search(r"\d+", header.get_dtype())[0]) / 8e6


def deepened(checkpoint: Checkpoint, times: int, folder: Path) -> Checkpoint:
    """A file for each tensor, so that this process stays small: a child's peak starts from its parent's."""
    folder.mkdir()
    layers, shards = checkpoint.config["num_hidden_layers"], {}
    for path in checkpoint.weight_files():
        with safe_open(path, "numpy") as file:
            names = file.keys()
        for name in names:
            with safe_open(path, "numpy") as file:
                tensor = file.get_tensor(name)
            for copy in {_LAYER.sub(lambda found, n=n: str(int(found[0]) + n * layers), name) for n in range(times)}:
                shards[copy] = f"{copy}.safetensors"
                save_file({copy: tensor}, folder / shards[copy])
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    (folder / "config.json").write_text(json.dumps(checkpoint.config | {"num_hidden_layers": times * layers}))
    for path in checkpoint.folder.glob("tokenizer*.json"):
        shutil.copy(path, folder)
    return Checkpoint(str(folder))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoints", nargs="*", default=[DRAFT, TARGET])
    parser.add_argument("--deepen", type=int, metavar="TIMES")
    parser.add_argument("--precisions", default="fp32,int8,int4")
    args = parser.parse_args()
    precisions, rows = args.precisions.split(","), []
    for source in args.checkpoints:
        with tempfile.TemporaryDirectory() as scratch:
            models = {source: open_checkpoint(source)}
            if args.deepen:
                models[f"{args.deepen} times its layers"] = deepened(models[source], args.deepen, Path(scratch, "deep"))
            for name, model in models.items():
                given = model.adapter.files.source if model.adapter else model.source
                export = [sys.executable, "-m", "foredraft", "export", given, "-o", f"{scratch}/out", "--force"]
                sizes = list(tensor_megabytes(model))
                peaks = [peak_megabytes(*export, "--no-warm", "--precision", precision) for precision in precisions]
                peaks.append(peak_megabytes(*export))
                rows.append([name, *(f"{size:,.0f}" for size in (sum(sizes), max(sizes), *peaks))])
    headings = [*(f"Peak, {precision}" for precision in precisions), "Peak, with warming"]
    print_table(["MB", "Checkpoint", "Largest tensor", *headings], rows)


if __name__ == "__main__":
    main()
