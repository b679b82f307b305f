"""Where a head is trained, and in which type."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from ...engines.bundle.memory_plan import free_host_memory


@dataclass(frozen=True)
class Device:
    place: torch.device
    floats: torch.dtype

    def __str__(self) -> str:
        name = torch.cuda.get_device_name(self.place) if self.place.type == "cuda" else self.place.type
        return f"{name} in {str(self.floats).removeprefix('torch.')}"

    @property
    def is_gpu(self) -> bool:
        return bool(self.place.type != "cpu")

    @property
    def free_bytes(self) -> int:
        """The device's free memory. Accelerators other than NVIDIA's are taken to share the host's."""
        if self.place.type == "cuda":
            return int(torch.cuda.mem_get_info(self.place)[0])
        return free_host_memory()

    def autocast(self) -> AbstractContextManager[object]:
        mixed: AbstractContextManager[object] = torch.autocast(
            self.place.type, torch.bfloat16, enabled=self.floats != torch.float32
        )
        return mixed

    def optimizing(self) -> AbstractContextManager[object]:
        """Returns a context for an optimizer's step, which keeps it out of bfloat16 if training is in float32.

        Muon multiplies in bfloat16 unasked, which takes many times as long on a CPU that lacks it.
        """
        return _NoBfloat16() if self.floats == torch.float32 else nullcontext()


class _NoBfloat16(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].clone() if func is torch.Tensor.bfloat16 else func(*args, **kwargs or {})


HOST = Device(torch.device("cpu"), torch.float32)


def choose_device() -> Device:
    """Returns the device to train on: a GPU in bfloat16 if torch has one, or else the CPU.

    A CPU gets bfloat16 only if that is measured to be faster there, as few have it in hardware.
    """
    if gpu := torch.accelerator.current_accelerator(check_available=True):
        return Device(gpu, torch.bfloat16)
    return Device(HOST.place, min((torch.float32, torch.bfloat16), key=_product_seconds))


def _product_seconds(floats: torch.dtype) -> float:
    matrix = torch.ones(512, 512, dtype=floats)
    times = []
    for _ in range(5):
        started = time.perf_counter()
        matrix @ matrix.T
        times.append(time.perf_counter() - started)
    return min(times)
