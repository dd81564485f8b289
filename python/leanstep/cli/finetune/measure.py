"""What an optimizer costs, measured the same way whoever wrote it."""

from __future__ import annotations

import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback


class StepTimer(TrainerCallback):
    """Times `optimizer.step()` alone: not the backward pass, Trainer's clipping or the scheduler."""

    def __init__(self, device: torch.device) -> None:
        self.seconds: list[float] = []
        self._device = device
        self._start = 0.0

    def _now(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return time.perf_counter()

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self._start = self._now()

    def on_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self.seconds.append(self._now() - self._start)


def state_bytes(optimizer: torch.optim.Optimizer) -> int:
    """The bytes of all tensors in the optimizer's state, with a shared tensor counted once."""
    if hasattr(optimizer, "state_bytes"):
        return int(optimizer.state_bytes())
    return sum({id(tensor): tensor.nbytes for tensor in _tensors(optimizer.state)}.values())


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if hasattr(value, "__tensor_flatten__"):  # a wrapper, such as torchao's, whose own dtype is not what it stores
        yield from _tensors([getattr(value, name) for name in value.__tensor_flatten__()[0]])
    elif isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)


def peak_memory_bytes(device: torch.device) -> int:
    """On a GPU, the most that torch has allocated; otherwise the process's peak resident size."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    status = Path("/proc/self/status")
    # On Linux getrusage starts from the parent's peak, so it is only the fallback.
    if status.exists() and (peak := re.search(r"VmHWM:\s*(\d+) kB", status.read_text())):
        return int(peak[1]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
