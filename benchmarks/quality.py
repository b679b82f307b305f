"""How far a bundle's target is from its checkpoint in float32 under transformers, on the bundle's own answers.

Further bundles, and the peers' formats, are judged on the very same tokens.
"""

import json
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from peers import genai, install, llama_cpp
from report import print_table
from transformers import AutoModelForCausalLM
from workload import TARGET, arguments, load_prompts

from foredraft import Generator

Sequences = list[tuple[list[int], int]]  # each one's ids, and how many of the last are scored


def own_logits(bundle: Path, sequences: Sequences, threads: int) -> np.ndarray:
    with Generator(bundle, threads=threads) as generator:
        return np.concatenate([generator.logits(ids)[-count:] for ids, count in sequences])


def peer_logits(folder: Path, checkpoint: str, sequences: Sequences, threads: int) -> Iterator[tuple[str, np.ndarray]]:
    for peer, install_peer in ((llama_cpp, install.install_llama_cpp), (genai, install.install_genai)):
        home = folder.absolute() / peer.NAME
        install_peer(home, {"target": checkpoint})
        # llama.cpp's Python package is used from its source, on the libraries that were built for the server.
        environment = {
            "PYTHONPATH": os.pathsep.join(map(str, home.glob("source/*/"))),
            "LLAMA_CPP_LIB_PATH": str(home / "build/bin"),
        }
        for model in sorted(home.glob("target-*")):
            with tempfile.TemporaryDirectory() as scratch:
                output = Path(scratch, "logits.npy")
                worker = Path(install.__file__).with_name("logits_worker.py")
                command = [home / "env/bin/python", "-P", worker, model, str(threads), output]
                subprocess.run(command, input=json.dumps(sequences).encode(), env=os.environ | environment, check=True)
                yield f"{peer.NAME} {model.stem.removeprefix('target-')}", np.load(output)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--checkpoint", default=TARGET, help="what the bundle's target was exported from")
    parser.add_argument("--beside", type=Path, nargs="+", default=[], metavar="BUNDLE", help="of the same checkpoint")
    parser.add_argument("--peers", type=Path, metavar="FOLDER", help="where to install the peers, once")
    args = parser.parse_args()

    sequences = []
    with Generator(args.bundle, threads=args.threads) as generator:
        for _, prompt in load_prompts(args):
            answer = generator.generate(prompt, max_tokens=args.max_tokens, temperature=0).token_ids
            sequences.append((prompt + answer[:-1], len(answer)))
    reference = AutoModelForCausalLM.from_pretrained(args.checkpoint, dtype=torch.float32)
    with torch.inference_mode():
        exact = torch.cat([reference(torch.tensor([ids]), logits_to_keep=count).logits[0] for ids, count in sequences])
    del reference
    exact = exact.double().log_softmax(-1)

    def row(name: str, logits: np.ndarray) -> list[str]:
        rounded = torch.from_numpy(logits).double().log_softmax(-1)
        divergence = (exact.exp() * (exact - rounded)).sum(-1).mean()
        return [name, f"{divergence:.4f}", f"{(exact.argmax(-1) == rounded.argmax(-1)).double().mean():.1%}"]

    rows = [row(str(bundle), own_logits(bundle, sequences, args.threads)) for bundle in [args.bundle, *args.beside]]
    if args.peers:
        rows += [row(*found) for found in peer_logits(args.peers, args.checkpoint, sequences, args.threads)]
    print_table([f"Over {len(exact)} tokens", "Mean KL from fp32, nats", "Same top token"], rows)


if __name__ == "__main__":
    main()
