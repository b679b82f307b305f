"""A peer's logits after every token of some sequences: their ids as JSON in, the last rows of each as .npy out.

Runs in the peer's own environment. Usage: logits_worker.py MODEL THREADS OUTPUT, where MODEL is a .gguf or a folder.
"""

import json
import os
import sys
from collections.abc import Callable

import numpy as np

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

Logits = Callable[[list[int]], np.ndarray]


def open_llama_cpp(path: str, threads: int, context: int) -> Logits:
    from llama_cpp import Llama

    model = Llama(path, n_ctx=context, n_threads=threads, n_threads_batch=threads, logits_all=True, verbose=False)

    def logits(ids: list[int]) -> np.ndarray:
        model.reset()
        model.eval(ids)
        return model.scores[: len(ids)]

    return logits


def open_genai(path: str, threads: int, context: int) -> Logits:
    import onnxruntime_genai as genai

    config = genai.Config(path)
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
    model = genai.Model(config)

    def logits(ids: list[int]) -> np.ndarray:
        params = genai.GeneratorParams(model)
        params.set_search_options(max_length=context)
        generator = genai.Generator(model, params)
        generator.append_tokens(ids)
        return generator.get_output("logits")[0]

    return logits


def main(path: str, threads: int, output: str) -> None:
    sequences = json.load(sys.stdin)  # each is its ids, and how many rows are wanted
    open_peer = open_llama_cpp if path.endswith(".gguf") else open_genai
    logits = open_peer(path, threads, max(len(ids) for ids, _ in sequences) + 1)
    np.save(output, np.concatenate([logits(ids)[-count:].copy() for ids, count in sequences]))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3])
