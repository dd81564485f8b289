"""``step_in_backward``: updates parameters as their gradients arrive, so that gradients never pile up."""

from __future__ import annotations

import contextlib
import functools
import math
import threading
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from leanstep import _torch
from leanstep._groups import Group, check_shared, narrowed
from leanstep._imports import after_import
from leanstep._runtime import taken_in_backward
from leanstep.backward.hooks import BUCKET_BYTES, GradientHooks, scaled_passes
from leanstep.optim import Optimizer

_SCALER = (
    "step_in_backward cannot work with a GradScaler, which has to see every gradient before any is applied. Train in "
    "bf16, which needs no scaler, or step as usual"
)
_ACCUMULATION = (
    "step_in_backward took {} steps for one call of optimizer.step(), one in each backward pass. To accumulate "
    "gradients, run every pass but the last inside `with handle.paused():`"
)
_CLIPPING = (
    "clipping has no effect on parameters that step in backward, as they have already stepped. Turn it off (in "
    "Trainer, with max_grad_norm=0), or step as usual"
)


def step_in_backward(optimizer: Optimizer, *, bucket_bytes: int = BUCKET_BYTES) -> BackwardHandle:
    """From now on, ``backward()`` steps each parameter and frees its gradient. The weights are those of a usual step.

    ``optimizer.step()`` and ``zero_grad()`` may stay in the loop, where they have nothing left to do. Under
    accelerate and transformers' Trainer it follows their gradient accumulation. Elsewhere, use the handle's ``paused``.

    Args:
        bucket_bytes: a device's gradients wait until they hold this much memory, and then step together. With 0,
            each steps as it arrives, which is slower.

    Example:
        >>> handle = leanstep.step_in_backward(opt)
        >>> handle.remove()
    """
    return BackwardHandle(optimizer, bucket_bytes)


class BackwardHandle(GradientHooks):
    """Pauses or ends what ``step_in_backward`` began. Dropping the handle changes nothing."""

    name, steps, does = "step_in_backward", True, "steps in backward"
    with_ranks = "a weight would step before its gradient is averaged over the ranks. Step as usual"

    def __init__(self, optimizer: Optimizer, bucket_bytes: int = BUCKET_BYTES) -> None:
        super().__init__(optimizer, bucket_bytes)
        self._lock = threading.RLock()  # autograd has a thread for each device
        self._paused = False
        self.only_for_accelerate = False  # for Trainer, whose user has no handle to remove when training has ended
        self._in_accelerate = False
        self.norms: dict[int, Tensor] = {}  # by id: of the gradients that accelerate's latest backward pass has used up
        self._steps_taken = 0  # since the latest call of optimizer.step()
        # These describe the backward pass that is running.
        self._pass: int | None = None
        self._places: dict[int, tuple[int, Group, int]] = {}  # by id: the group's first position, the group, the index
        self._buckets: defaultdict[torch.device, list[Tensor]] = defaultdict(list)
        self._held: defaultdict[torch.device, int] = defaultdict(int)  # bytes
        self._check_options()
        self._start()
        after_import("accelerate.accelerator", _follow_accelerate)

    def pause(self) -> None:
        """Lets gradients accumulate. The first backward pass after ``resume`` steps on their sum."""
        self._require_attached()
        self._paused = True

    def resume(self) -> None:
        self._require_attached()
        self._paused = False

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """``pause`` for the length of a ``with`` block."""
        before = self._paused
        self.pause()
        try:
            yield
        finally:
            self._paused = before

    # Called by autograd, accelerate and the optimizer.

    @contextlib.contextmanager
    def in_accelerate(self, *, accumulating: bool) -> Iterator[None]:
        self.norms, self._in_accelerate = {}, True
        try:
            with self.paused() if accumulating else contextlib.nullcontext():
                yield
        finally:
            self._in_accelerate = False

    def on_gradient(self, param: Tensor) -> None:
        with self._lock:
            if self._paused or param.grad is None or (self.only_for_accelerate and not self._in_accelerate):
                return
            if self._pass != _torch.backward_pass_id():
                self._begin_pass()
            if id(param) not in self._places:  # it has left the optimizer
                return
            device = param.device
            self._buckets[device].append(param)
            self._held[device] += param.grad.nbytes
            # A bucket steps on the stream of its last gradient, so it must not wait across streams.
            if self._held[device] >= self._bucket_bytes or _is_on_side_stream(device):
                del self._held[device]
                self._step(self._buckets.pop(device))

    def before_plain_step(self) -> bool:
        """Whether ``optimizer.step()`` has anything to do."""
        if hasattr(self._optimizer, "found_inf"):
            raise ValueError(_SCALER)
        if self._steps_taken > 1:
            warnings.warn(_ACCUMULATION.format(self._steps_taken), stacklevel=1)
        self._steps_taken = 0
        self._attach()
        return any(param.grad is not None for param in self._params())

    def _require_attached(self) -> None:
        if self._removed:
            raise ValueError("this handle has been removed. Call step_in_backward again for a new one")

    def _check_options(self) -> None:
        shared = self._optimizer.param_groups[0]
        if shared["max_grad_norm"] is not None:
            raise ValueError(
                f"step_in_backward cannot work with max_grad_norm={shared['max_grad_norm']} (LAMB's default is 1.0), "
                "which needs every gradient before any is applied. Pass max_grad_norm=None, or step as usual"
            )
        if shared["nonfinite"] != "skip_element":
            raise ValueError(
                f"step_in_backward cannot work with nonfinite={shared['nonfinite']!r}, which needs every gradient "
                'before any is applied. Use "skip_element", or step as usual'
            )
        if self._optimizer.runtime.distance:
            raise ValueError(
                "step_in_backward cannot work with Prodigy, whose estimate of d needs every gradient before any is "
                "applied. Use offload_gradients, or step as usual"
            )
        if self._optimizer.runtime.observers:
            raise ValueError("an Audit cannot follow step_in_backward. Remove one of them")

    def _begin_pass(self) -> None:
        """A pass that has raised leaves its buckets. Their gradients stay on the parameters, as they do in torch."""
        check_shared(self._optimizer.param_groups)
        self._check_options()
        if _torch.backward_pass_id() in scaled_passes:
            raise ValueError(_SCALER)
        if _torch.is_in_nested_backward():
            raise ValueError(
                "step_in_backward cannot work with one backward pass inside another, as a shared weight would step "
                "on part of its gradient. For activation checkpointing, pass use_reentrant=False"
            )
        self._pass = _torch.backward_pass_id()
        self._buckets.clear()
        self._held.clear()
        self._places = {
            id(param): (first, group, index)
            for first, group in self._optimizer.stepped_groups()
            for index, param in enumerate(group["params"])
        }
        _torch.after_backward_pass(self._end_pass)

    def _step(self, params: Sequence[Tensor]) -> None:
        groups = [
            (first + index, group if len(group["params"]) == 1 else narrowed(group, index, index + 1))
            for first, group, index in (self._places[id(param)] for param in params)
        ]
        self._optimizer.step_part(groups)
        if self._in_accelerate:
            norms = _torch.norms([param.grad for param in params if param.grad is not None])
            self.norms.update(zip(map(id, params), norms, strict=True))
        for _, group in groups:
            group["params"][0].grad = None

    def _end_pass(self) -> None:
        with self._lock:
            if self._removed:
                return
            # Those in the buckets, those with a gradient from while it was paused, and those that have no hook yet.
            if rest := [param for param in self._params() if param.grad is not None and id(param) in self._places]:
                self._step(rest)
            self._steps_taken += 1
            self._attach()
            self._optimizer.runtime.finish()


def _is_on_side_stream(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.current_stream(device) != torch.cuda.default_stream(device)


def _handles() -> set[BackwardHandle]:
    return {handle for handle in taken_in_backward.values() if isinstance(handle, BackwardHandle)}


@functools.cache
def _follow_accelerate(module: ModuleType) -> None:
    """Wraps two methods of Accelerator, which has no hooks. Trainer accumulates and clips through them."""
    backward, clip = module.Accelerator.backward, module.Accelerator.clip_grad_norm_

    @functools.wraps(backward)
    def backward_or_accumulate(self: Any, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for handle in _handles():
                stack.enter_context(handle.in_accelerate(accumulating=not self.sync_gradients))
            return backward(self, *args, **kwargs)

    @functools.wraps(clip)
    def clip_or_warn(self: Any, parameters: Any, max_norm: float, norm_type: float = 2, **kwargs: Any) -> Any:
        """Trainer logs the norm that this returns. To have it without clipping, it clips to infinity."""
        if not (handles := _handles()):
            return clip(self, parameters, max_norm, norm_type, **kwargs)
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        used_up = [id(param) for param in parameters if param.grad is None]
        if max_norm != math.inf and any(taken_in_backward.get(key) in handles for key in used_up):
            warnings.warn(_CLIPPING, stacklevel=2)
        rest = clip(self, parameters, max_norm, norm_type, **kwargs)
        norms = [handle.norms[key] for handle in handles for key in used_up if key in handle.norms]
        if not norms or norm_type != 2:
            return rest
        return torch.linalg.vector_norm(torch.stack([norm.to(norms[0].device).float() for norm in (*norms, rest)]))

    module.Accelerator.backward, module.Accelerator.clip_grad_norm_ = backward_or_accumulate, clip_or_warn
