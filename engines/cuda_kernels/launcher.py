"""Putting compiled kernels on a GPU, and launching them."""

import ctypes
import struct
from collections.abc import Iterable, Mapping
from typing import Any

from ..cuda import Device, find_chip
from .compiler import Kernel, argument_formats, compile_all

_OLDEST_WITH_OVERLAP = 90


class Launcher:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.chip = find_chip()
        self._functions: dict[Kernel, Any] = {}

    def load(self, kernels: Iterable[Kernel]) -> None:
        missing = [kernel for kernel in kernels if kernel not in self._functions]
        for kernel, code in compile_all(missing, self.chip.sm).items():
            self._functions[kernel] = self.device.load_kernel(code, b"run", kernel.shared_bytes)

    def launch(self, kernel: Kernel, blocks: tuple[int, ...], arguments: Mapping[str, float]) -> None:
        """Queues a loaded kernel. A field of its `Arguments` struct that `arguments` lacks is null, or zero."""
        formats = argument_formats(kernel.file)
        packed = struct.pack("".join(formats.values()), *(arguments.get(name, 0) for name in formats))
        pointers = (ctypes.c_char_p * 1)(packed)
        overlaps = kernel.overlaps and self.chip.sm >= _OLDEST_WITH_OVERLAP
        function = self._functions[kernel]
        self.device.run_kernel(
            function, blocks, kernel.threads, ctypes.addressof(pointers), kernel.shared_bytes, overlaps
        )
