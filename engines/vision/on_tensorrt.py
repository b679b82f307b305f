"""An image encoder as a TensorRT engine of its own."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial

import numpy as np

from ...errors import ForedraftError
from ..backend import Backend, Floats
from ..bundle.held_file import HeldFile
from ..bundle.reader import Bundle
from ..bundle.vision import FEATURES, NUM_PATCHES, PATCHES, ROLE
from ..cuda import Device
from ..gpu.backend import GpuBackend
from ..trt.engine import LoadedEngine
from ..trt.store import EngineRecord, Site, find_site
from .encoder import Load, Runner


def hold(bundle: Bundle, threads: int | None, target: Backend) -> Load:
    """Opens the encoder's engine file, and returns the function that loads it.

    If the bundle lacks this engine, only that function raises, so the bundle still answers text.
    """
    assert isinstance(target, GpuBackend)
    site = find_site(bundle)
    try:
        record = site.candidates(ROLE)[0]
    except ForedraftError as error:
        return partial(_refuse, str(error))
    return partial(_Engine, site, target.device, record, HeldFile(site.store.path(record)))


def _refuse(message: str) -> Runner:
    raise ForedraftError(message)


class _Engine:
    """A `Runner` for an image encoder's TensorRT engine.

    Its activations take memory only while it runs, since they are large and images are rare among passes.
    """

    def __init__(self, site: Site, device: Device, record: EngineRecord, file: HeldFile) -> None:
        assert site.store.bundle.manifest.vision
        self._vision = site.store.bundle.manifest.vision
        self._device = device
        with device:
            self._engine = LoadedEngine(site, device, record, file)
            self._context = self._engine.new_context(profile=0, captured=False)

    def run(self, inputs: Mapping[str, Floats]) -> Floats:
        device, engine = self._device, self._engine
        tokens = inputs[PATCHES].shape[1] // self._vision.axes(1)[NUM_PATCHES]
        features = np.empty((tokens, self._vision.width), np.float32)
        with device, ExitStack() as borrowed:
            sizes = {name: array.nbytes for name, array in {**inputs, FEATURES: features}.items()}
            addresses = {name: borrowed.enter_context(device.borrow(size)) for name, size in sizes.items()}
            engine.set_activations(self._context, borrowed.enter_context(device.borrow(max(engine.workspace_bytes, 1))))
            for name, array in inputs.items():
                device.upload_unpinned(addresses[name], array.ctypes.data, array.nbytes)
            engine.set_tensors(self._context, {name: array.shape for name, array in inputs.items()}, addresses)
            engine.enqueue(self._context)
            device.download_unpinned(features, addresses[FEATURES])
        return features

    def close(self) -> None:
        with self._device:
            self._engine.close()
