"""One step, in its own process. Usage: python -m gpu_report.worker TASK FINDINGS

Each step imports what it needs itself, so that a missing package costs only the steps that use it.
"""

import faulthandler
import os
import pickle
import signal
import sys
import time
from pathlib import Path

from .findings import FailedError, Findings, LeftOutError
from .settings import CONTEXT, PEER, Settings

_ROOMY_BYTES = 5e9  # for the default shape in fp16, ours and the peer's together


def probe(settings: Settings, backend: str, findings: Findings) -> None:
    from foredraft import ForedraftError
    from foredraft.engines import cuda
    from foredraft.engines.ort import providers
    from foredraft.engines.registry import BACKENDS
    from foredraft.engines.trt.build import check_support_here, choose_target

    kind = BACKENDS[backend]
    try:
        kind.require()
        if kind.compiled:
            library, target = choose_target(())
            library.check_version(backend)
            check_support_here(library, target)
            findings.add(library=str(library), is_rtx=library.is_rtx)
    except ForedraftError as error:
        raise LeftOutError(str(error)) from None
    if kind.needs_nvidia:
        gpu = cuda.find_gpu("cuda")
        device = f"{gpu.name} (sm {gpu.sm})"
        findings.add(small=gpu.integrated or kind.free_memory() < _ROOMY_BYTES)
    else:
        adapter = providers.webgpu_device().device
        device = adapter.metadata.get("Description") or f"{adapter.vendor} adapter {adapter.device_id:#x}".strip()
    simulated = simulation(settings, backend)
    findings.add(device=simulated or device, compiled=kind.compiled, simulated=simulated)


def weights(settings: Settings, subject: str, findings: Findings) -> None:
    from .checkpoints import write_checkpoints

    findings.add(description=write_checkpoints(settings))


def export(settings: Settings, backend: str, findings: Findings) -> None:
    from foredraft.exporter.export import export as export_bundle
    from foredraft.exporter.export import open_models
    from foredraft.exporter.settings import ExportSettings

    target = str(settings.target_folder)
    draft = settings.draft_folder and str(settings.draft_folder)
    context = min(CONTEXT, open_models(ExportSettings(target))["target"].max_positions)
    asked = ExportSettings(target, draft, backend, settings.precision, context=context, warm=bool(settings.checkpoint))
    manifest = export_bundle(asked, settings.folder_of(backend))
    models = {
        role: f"{graph.family}, {graph.parameters:,} parameters in {graph.geometry.layers} layers, {graph.precision}"
        for role, graph in manifest.graphs.items()
    }
    findings.add(models=models)


def suite(settings: Settings, backend: str, findings: Findings) -> None:
    from .suite import run_suite

    run_suite(settings, backend, simulation(settings, backend) is not None, findings)


def build(settings: Settings, backend: str, findings: Findings) -> None:
    from foredraft.engines.trt.build import build_engines

    outcomes = build_engines(settings.folder_of(backend))
    findings.add(engine_bytes={f"{each.record.role}, {each.record.form}": each.record.file.size for each in outcomes})


def trial(settings: Settings, backend: str, findings: Findings) -> None:
    """A first load, which tries the engines or the kernels."""
    import msgspec

    from foredraft import Generator
    from foredraft.engines.bundle.reader import open_bundle
    from foredraft.engines.trt.store import EngineStore
    from foredraft.runtime.diagnostics.bundle_report import report_trials

    bundle = open_bundle(settings.folder_of(backend))
    try:
        started = time.perf_counter()
        with Generator(bundle.folder):
            findings.add(load_seconds=time.perf_counter() - started)
    finally:
        trials = report_trials(bundle)
        tried = [record for record in EngineStore(bundle).records if record.engine in trials]
        findings.add(trials=[{"engine": str(each), **msgspec.to_builtins(trials[each.engine])} for each in tried])


def verify(settings: Settings, backend: str, findings: Findings) -> None:
    from foredraft.runtime.diagnostics.verify.run import verify_bundle

    verdict = verify_bundle(settings.folder_of(backend))
    findings.add(checks=[{"name": each.name, "status": each.status, "message": each.detail} for each in verdict.checks])
    if verdict.cause:
        raise FailedError(verdict.cause)


def timing(settings: Settings, backend: str, findings: Findings) -> None:
    from .timing import time_backend

    time_backend(settings, backend, simulation(settings, backend) is not None, findings)


def clients(settings: Settings, backend: str, findings: Findings) -> None:
    from .crowd import time_clients

    time_clients(settings, backend, findings)


_STEPS = {step.__name__: step for step in (probe, weights, export, suite, build, trial, verify, timing, clients)}


def simulation(settings: Settings, backend: str) -> str | None:
    """What takes the place of a GPU for this backend, if anything does."""
    if backend == "webgpu" and os.environ.get("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"):
        return "a software adapter"
    if backend.startswith("tensorrt") and settings.simulate:
        return "stand-ins for the driver and TensorRT's runtime"
    if backend == "cuda" and settings.simulate:
        return "a stand-in for the CUDA provider"
    return None


def run_step(settings: Settings, subject: str, name: str, findings: Findings) -> None:
    from foredraft import ForedraftError

    try:
        if subject == PEER:
            from . import peer

            peer.STEPS[name](settings, findings)
        elif simulation(settings, subject) and name not in ("export", "suite"):  # the suite installs its own
            from .simulated import simulating

            with simulating(settings, subject):
                _STEPS[name](settings, subject, findings)
        else:
            _STEPS[name](settings, subject, findings)
    except ForedraftError as error:
        raise FailedError(str(error)) from None


def main(task: Path, findings: Findings) -> None:
    if hasattr(faulthandler, "register"):  # so that the report shows where a step hung
        faulthandler.register(signal.SIGTERM, chain=True)
    try:
        run_step(*pickle.loads(task.read_bytes()), findings)
    except ModuleNotFoundError as error:
        extra = 'Run `pip install ".[export]"`, or name another environment with `make gpu-report PYTHON=...`.'
        findings.add(ending=("left out", f"This Python has no {error.name}. {extra}"))
    except LeftOutError as error:
        findings.add(ending=("left out", str(error)))
    except FailedError as error:
        findings.add(ending=("failed", str(error)))
    else:
        findings.add(ending=("done", ""))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Findings(Path(sys.argv[2])))
