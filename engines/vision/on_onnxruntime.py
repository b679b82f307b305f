"""An image encoder on one of onnxruntime's providers."""

from collections.abc import Mapping
from functools import partial

from ..backend import Backend, Floats
from ..bundle.held_file import HeldFile
from ..bundle.manifest import KERNELS, FileRecord
from ..bundle.reader import Bundle, check_content
from ..host_memory import zeroed
from ..kernels import library
from ..ort.providers import Weights, calling, open_session, turn_on
from .encoder import Load

_NAME = "the image encoder"


def hold(provider: str, bundle: Bundle, threads: int | None, target: Backend) -> Load:
    vision = bundle.manifest.vision
    assert vision
    on_kernels = provider == "cpu" and KERNELS in vision.variants and bool(library.choose().variant)
    graph = (bundle.folder / vision.variants.get(KERNELS if on_kernels else provider, vision.graph)).read_bytes()
    weights = HeldFile(bundle.folder / vision.weights)
    return partial(_Session, provider, threads, graph, on_kernels, weights, bundle.manifest.files[vision.weights])


class _Session:
    def __init__(
        self, provider: str, threads: int | None, graph: bytes, on_kernels: bool, file: HeldFile, record: FileRecord
    ) -> None:
        self._provider = provider
        content = zeroed(file.size, f"the weights of {_NAME}", "export again in a smaller `--precision`")
        file.read_into(content.data)
        check_content(file, content.data, record)
        with calling("load", _NAME, provider):
            weights = Weights(file.path.name, content)
            # The kernels for quantized products on tensor cores are for a few rows, and a view has hundreds.
            self._session = open_session(
                graph, provider, threads, on_kernels=on_kernels, tensor_cores=False, weights=weights
            )

    def run(self, inputs: Mapping[str, Floats]) -> Floats:
        with calling("run", _NAME, self._provider):
            features: Floats = self._session.run(None, inputs)[0][0].copy()  # or it would keep the session's memory
        return features

    def close(self) -> None:
        with turn_on(self._provider):
            self._session = None
