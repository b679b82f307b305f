"""Plain greedy decoding on onnxruntime-genai, for speed.py: a JSON request a line in, a JSON timing a line out.

Runs in the peer's own environment. Usage: genai_worker.py MODEL_FOLDER THREADS
"""

import json
import os
import sys
import time

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime_genai as genai


def main(folder: str, threads: int) -> None:
    config = genai.Config(folder)
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
    model = genai.Model(config)
    for line in sys.stdin:
        request = json.loads(line)
        called = time.perf_counter()
        params = genai.GeneratorParams(model)
        params.set_search_options(do_sample=False, max_length=len(request["ids"]) + request["max_tokens"])
        generator = genai.Generator(model, params)
        generator.append_tokens(request["ids"])
        times = []
        while not generator.is_done():
            generator.generate_next_token()
            times.append(time.perf_counter())
        del generator
        timing = {"tokens": len(times), "prefill": times[0] - called, "decode": times[-1] - times[0]}
        print(json.dumps(timing), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
