"""The trial that checks Foredraft's CUDA kernels on a device, once for each bundle."""

import hashlib
import os
from pathlib import Path

import msgspec

from ...version import VERSION
from ..backend import ForwardInput
from ..bundle.reader import Bundle, open_bundle
from ..bundle.reference import read_reference
from ..cuda import find_chip, find_gpu
from ..cuda_kernels.compiler import fingerprint
from ..finite_passes import finite_forward
from ..gpu import trial_child
from ..gpu.trial_checks import Checks, judged
from ..gpu.trial_results import UNFINISHED, Trial, forget_result, one_at_a_time, read_result, save_result
from ..ort.providers import import_onnxruntime
from ..progress import PROGRESS
from .models import on_kernels, open_paged

_SEQUENCES = 2
_WIDTHS = (1, 1, 4, 16, 40)  # of passes: one for each kernel of a product that a narrow pass has


def trial_of(bundle: Bundle) -> Trial:
    """Returns the saved trial of the kernels for this bundle and GPU, or runs one.

    A trial that could not be run is not saved, so the next load repeats it.
    """
    name = _file_name(bundle)
    if known := read_result(name):
        return known
    with one_at_a_time():
        if known := read_result(name):
            return known
        PROGRESS.info(
            "Compiling Foredraft's kernels for %s, and trying them. That is done once.", find_gpu("cuda").name
        )
        trial = try_in_child(bundle.folder) or _try_here(name, bundle)
        if trial.outcome != "failed":
            save_result(name, trial, "Foredraft's kernels")
        return trial


def try_in_child(folder: Path) -> Trial | None:
    return trial_child.run(__name__, os.fsencode(folder))


def main() -> None:
    """Runs the trial in the child process that `try_in_child` starts."""
    trial_child.answer(lambda task: try_kernels(open_bundle(Path(os.fsdecode(task)))))


def try_kernels(bundle: Bundle) -> Trial:
    """Runs the trial: the target must match the reference values, and each model give the same bits in any pass.

    A head need only give finite logits.
    """

    def check() -> Trial:
        paged = on_kernels(bundle, find_chip())
        graphs = paged.manifest.graphs
        with bundle.checking_weights(), open_paged(paged, _SEQUENCES) as models:
            details = {}
            for role, model in models.items():
                graph = graphs[role]
                if graph.head:  # a head's logits depend on how its rows are grouped
                    finite_forward(model, {0: ForwardInput.chain(0, [0, 0])})
                    continue
                checks = Checks(model, graph, read_reference(bundle), _WIDTHS)
                details[role] = checks.run(role == "target", [_SEQUENCES] if model.per_pass > 1 else [])
        return Trial("passed", details["target"])

    return judged(check)


def _try_here(name: str, bundle: Bundle) -> Trial:
    """Runs the trial in this process.

    If that dies, the next start finds the trial unfinished, and takes the standard operators.
    """
    save_result(name, UNFINISHED)
    try:
        return try_kernels(bundle)
    finally:
        forget_result(name)


def _file_name(bundle: Bundle) -> str:
    """Returns the name under which the trial is saved.

    Another graph, GPU, generation of driver, compiler, onnxruntime or Foredraft gets another name, and so a trial of
    its own.
    """
    software = [VERSION, fingerprint(), import_onnxruntime("cuda").__version__]
    subject = msgspec.json.encode([bundle.manifest.files, find_gpu("cuda"), software])
    return f"kernels-{hashlib.sha256(subject).hexdigest()[:24]}.json"
