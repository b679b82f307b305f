"""onnxruntime-genai on the same checkpoint at the same precision, with the fastest of its settings."""

import json
import queue
import subprocess
import tempfile
import threading
from contextlib import closing, suppress
from statistics import median
from typing import Any

from .findings import FailedError, Findings, LeftOutError
from .settings import CHECKOUT, PEER, Settings

_WORKER = CHECKOUT / "benchmarks" / "peers" / "genai_worker.py"
_PATIENCE = 45  # seconds for one answer, loading included
_TRIAL_PROMPT = list(range(3, 67))
_TRIAL_ANSWERS = 4
# CUDA graphs and tensor-core kernels for quantized weights are both off by default.
_CUDA_OPTIONS = (
    {"cuda_graph": True, "tensor_cores": False},
    {"cuda_graph": True, "tensor_cores": True},
    {"cuda_graph": False, "tensor_cores": False},
)
_DESCRIBE = """
import importlib.util, json, onnxruntime_genai as genai
lacking = [name for name in ("torch", "transformers", "onnx_ir") if not importlib.util.find_spec(name)]
print(json.dumps([genai.__version__, genai.is_cuda_available(), lacking]))
"""


class PeerError(Exception):
    """The peer has stopped, or gave no answer in time."""


class Peer:
    """The peer's worker process. It may have an environment of its own."""

    def __init__(self, settings: Settings, options: dict[str, bool]) -> None:
        folder = settings.folder_of(PEER)
        config = json.loads((folder / "genai_config.json").read_text("utf-8"))
        if options:
            session = config["model"]["decoder"]["session_options"]
            session["provider_options"][0]["cuda"]["enable_cuda_graph"] = str(int(options["cuda_graph"]))
            session["ep.cuda.fpa_intb_gemm"] = str(int(options["tensor_cores"]))
        (folder / "genai_config.json").write_text(json.dumps(config), "utf-8")

        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115  (`close` closes it)
        self._process = subprocess.Popen(
            [settings.peer_python, _WORKER, folder, "{}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
        )
        self._replies: queue.Queue[str | None] = queue.Queue()
        threading.Thread(target=self._read_replies, daemon=True).start()

    def answer(self, ids: list[int], tokens: int, options: dict[str, Any]) -> dict[str, Any]:
        """Its new `ids`, and the seconds that it took to `prefill` and to `decode`. After a PeerError it is closed."""
        search = {"do_sample": True, **options} if options["temperature"] else {}
        with suppress(OSError, queue.Empty):
            request = json.dumps({"ids": ids, "max_tokens": tokens, "search": search})
            print(request, file=self._process.stdin, flush=True)
            if line := self._replies.get(timeout=_PATIENCE):
                reply = json.loads(line)
                return {"steps": len(reply["ids"]) - 1} | reply
        self._log.seek(0)
        said = _last_line(self._log.read())
        self.close()
        raise PeerError(f"{PEER} stopped, or gave no answer in {_PATIENCE} s. {said}")

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._log.close()

    def _read_replies(self) -> None:
        for line in self._process.stdout:
            if line.startswith("{"):  # its libraries may print there too
                self._replies.put(line)
        self._replies.put(None)


def probe(settings: Settings, findings: Findings) -> None:
    try:
        done = subprocess.run([settings.peer_python, "-c", _DESCRIBE], capture_output=True, text=True)
    except OSError as error:
        raise LeftOutError(f"Cannot run `--peer-python`: {error.strerror}.") from None
    if done.returncode:
        raise LeftOutError(f"{PEER}-cuda is not installed, or does not load. {_last_line(done.stderr)}")
    version, has_cuda, lacking = json.loads(_last_line(done.stdout))
    if not has_cuda and not settings.simulate:
        raise LeftOutError(f"This {PEER} has no CUDA. Install {PEER}-cuda in its place.")
    if lacking:
        raise LeftOutError(f"Its exporter needs {', '.join(lacking)}.")
    findings.add(library=f"{PEER} {version}", simulated="its CPU provider" if settings.simulate else None)


def export(settings: Settings, findings: Findings) -> None:
    provider, precision = "cuda", settings.precision
    if settings.simulate:
        provider, precision = "cpu", precision.replace("fp16", "fp32")
    command = [settings.peer_python, "-m", "onnxruntime_genai.models.builder", "-e", provider, "-p", precision]
    command += ["-i", settings.target_folder, "-o", settings.folder_of(PEER), "-c", settings.scratch / "peer-cache"]
    command += ["--extra_options", "hf_token=false", "hf_remote=false"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise FailedError(f"Its exporter ended with status {done.returncode}. {_last_line(done.stderr)}")
    findings.add(weight_bytes=sum(path.stat().st_size for path in settings.folder_of(PEER).glob("model.onnx*")))


def trial(settings: Settings, findings: Findings) -> None:
    """Time each of its settings, and leave the fastest so far for `chosen_options`."""
    tried: list[dict[str, Any]] = []
    best = 0.0
    for options in [{}] if settings.simulate else _CUDA_OPTIONS:
        try:
            rate = _plain_rate(settings, options)
        except PeerError as error:
            tried.append({"options": options, "message": str(error)})
        else:
            tried.append({"options": options, "tokens_per_second": rate})
            if rate > best:
                best = rate
                (settings.scratch / "peer.json").write_text(json.dumps(options))
        findings.add(tried=tried)
    if not best:
        raise FailedError(f"It ran with none of its settings. {tried[-1].get('message', '')}")


def chosen_options(settings: Settings) -> dict[str, bool] | None:
    """What won the trial. None if the peer doesn't run here."""
    path = settings.scratch / "peer.json"
    return json.loads(path.read_text()) if path.exists() else None


def _plain_rate(settings: Settings, options: dict[str, bool]) -> float:
    with closing(Peer(settings, options)) as peer:
        answers = [peer.answer(_TRIAL_PROMPT, settings.tokens, {"temperature": 0}) for _ in range(_TRIAL_ANSWERS)]
    return median(answer["steps"] / answer["decode"] for answer in answers[1:])


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]


STEPS = {step.__name__: step for step in (probe, export, trial)}
