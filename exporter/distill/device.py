"""Where distillation computes, and in which type."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from ...engines.bundle.memory_plan import free_host_memory

_MOST_HOST_BATCH = 3 << 30  # bytes


@dataclass(frozen=True)
class Device:
    place: torch.device
    floats: torch.dtype

    def __str__(self) -> str:
        name = torch.cuda.get_device_name(self.place) if self.place.type == "cuda" else self.place.type
        return f"{name} in {str(self.floats).removeprefix('torch.')}"

    @property
    def batch_bytes(self) -> int:
        """What a batch of answers may take."""
        if self.place.type == "cuda":
            return int(torch.cuda.mem_get_info(self.place)[0]) // 2
        return min((free_host_memory() or _MOST_HOST_BATCH) // 3, _MOST_HOST_BATCH)

    @property
    def step_tokens(self) -> int:
        """To train on at a time."""
        return 1024 if self.place.type == "cpu" else 4096

    def autocast(self) -> AbstractContextManager[object]:
        mixed: AbstractContextManager[object] = torch.autocast(
            self.place.type, torch.bfloat16, enabled=self.floats != torch.float32
        )
        return mixed

    def optimizing(self) -> AbstractContextManager[object]:
        """Muon multiplies in bfloat16 unasked, which takes many times as long on a CPU that lacks it."""
        return _NoBfloat16() if self.floats == torch.float32 else nullcontext()


class _NoBfloat16(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].clone() if func is torch.Tensor.bfloat16 else func(*args, **kwargs or {})


def choose_device() -> Device:
    """A GPU if torch has one. A CPU takes bfloat16 only if that is the faster there, as few have it in hardware."""
    if gpu := torch.accelerator.current_accelerator(check_available=True):
        return Device(gpu, torch.bfloat16)
    return Device(torch.device("cpu"), min((torch.float32, torch.bfloat16), key=_product_seconds))


def _product_seconds(floats: torch.dtype) -> float:
    matrix = torch.ones(512, 512, dtype=floats)
    times = []
    for _ in range(5):
        started = time.perf_counter()
        matrix @ matrix.T
        times.append(time.perf_counter() - started)
    return min(times)
