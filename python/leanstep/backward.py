"""``step_in_backward``: updates each parameter as its gradient arrives, so that gradients never pile up."""

from __future__ import annotations

import contextlib
import gc
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from leanstep._callers import is_in_nested_backward
from leanstep._shards import is_dtensor
from leanstep._step.owner import backward_owners
from leanstep.optim import Optimizer

if TYPE_CHECKING:
    from torch.utils.hooks import RemovableHandle

_SCALER = (
    "step_in_backward cannot work with a GradScaler, which has to see every gradient before any is applied. Train in "
    "bf16, which needs no scaler, or step as usual"
)
_RANKS = (
    "step_in_backward cannot work with {}: a weight would step before its gradient is averaged over the ranks. Step "
    "as usual"
)


def step_in_backward(optimizer: Optimizer) -> BackwardHandle:
    """From now on, ``backward()`` steps each parameter and frees its gradient. The weights are those of a usual step.

    ``optimizer.step()`` and ``zero_grad()`` may stay in the loop, where they have nothing left to do.

    Example:
        >>> handle = leanstep.step_in_backward(opt)
        >>> handle.remove()
    """
    if not isinstance(optimizer, Optimizer):
        kind = type(optimizer)
        raise TypeError(f"step_in_backward takes one of leanstep's optimizers, not {kind.__module__}.{kind.__name__}")
    return BackwardHandle(optimizer)


class BackwardHandle:
    """Pauses or ends what ``step_in_backward`` began. Dropping the handle changes nothing."""

    def __init__(self, optimizer: Optimizer) -> None:
        if optimizer._owner.backward is not None:
            raise ValueError("this optimizer already steps in backward. Use the handle that it has, or remove() that")
        self._optimizer = optimizer
        self._hooks: dict[int, tuple[Tensor, RemovableHandle]] = {}  # by the parameter's id
        self._positions: dict[int, int] = {}  # likewise
        self._lock = threading.RLock()  # autograd has a thread for each device
        self._paused = self._removed = self._surveyed = self._stepping = False
        self._check_options()
        self._check_surroundings(scalers=False)
        self._attach()
        optimizer._owner.backward = self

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

    def remove(self) -> None:
        """Goes back to usual steps."""
        if not self._removed:
            self._removed = True
            for key, (_, hook) in self._hooks.items():
                hook.remove()
                del backward_owners[key]
            self._optimizer._owner.backward = None
            self._finish_step()

    def _require_attached(self) -> None:
        if self._removed:
            raise ValueError("this handle has been removed. Call step_in_backward again for a new one")

    def _params(self) -> list[Tensor]:
        return [param for group in self._optimizer.param_groups for param in group["params"]]

    def _position_of(self, param: Tensor) -> int | None:
        """Groups may be edited at any time, so a remembered position is checked before it is used."""
        index = remembered = self._positions.get(id(param), 0)
        for group in self._optimizer.param_groups:
            if 0 <= index < len(group["params"]) and group["params"][index] is param:
                return remembered
            index -= len(group["params"])
        self._positions = {id(each): position for position, each in enumerate(self._params())}
        return self._positions.get(id(param))

    def _attach(self) -> None:
        """Also called after each step, for parameters that have been added or unfrozen."""
        for param in self._params():
            if not param.requires_grad or id(param) in self._hooks:
                continue
            if (earlier := backward_owners.get(id(param))) and earlier.backward:
                warnings.warn(
                    "another optimizer stepped these parameters in backward, and no longer does", stacklevel=4
                )
                earlier.backward.remove()
            self._hooks[id(param)] = param, param.register_post_accumulate_grad_hook(self._step)
            backward_owners[id(param)] = self._optimizer._owner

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
        if self._optimizer._owner.observers:
            raise ValueError("an Audit cannot follow step_in_backward. Remove one of them")

    def _check_surroundings(self, *, scalers: bool) -> None:
        """Neither DDP nor GradScaler tells an optimizer of itself before backward, so this looks for living ones."""
        params = self._params()
        if self._optimizer._owner.process_group is not None or any(map(is_dtensor, params)):
            raise ValueError(_RANKS.format("ZeRO or sharded parameters"))
        if _find_obstacle(params, scalers):
            gc.collect()  # it may be garbage
            if message := _find_obstacle(params, scalers):
                raise ValueError(message)

    def _step(self, param: Tensor) -> None:
        with self._lock:
            if self._paused or param.grad is None or (position := self._position_of(param)) is None:
                return
            self._check_options()
            if not self._surveyed:
                self._check_surroundings(scalers=True)
                self._surveyed = True
            if is_in_nested_backward():
                raise ValueError(
                    "step_in_backward cannot work with one backward pass inside another, as a shared weight would step "
                    "on part of its gradient. For activation checkpointing, pass use_reentrant=False"
                )
            # Once for each parameter: a pass that ends in an error drops its callbacks, and the next one needs its own.
            torch.autograd.Variable._execution_engine.queue_callback(self._after_backward)
            self._step_one(position, param)

    def _step_one(self, position: int, param: Tensor) -> None:
        self._stepping = True
        with torch.no_grad(), self._optimizer._owner.part_of_a_step():
            self._optimizer._call_op(only=position)
        param.grad = None

    def _after_backward(self) -> None:
        with self._lock:
            if not self._stepping:
                return
            for position, param in enumerate(self._params()):
                if param.grad is not None:  # from while it was paused, or it has no hook yet
                    self._step_one(position, param)
            self._attach()
            self._finish_step()

    def _finish_step(self) -> None:
        self._stepping = False
        self._optimizer._owner.finish_parts()

    def _before_plain_step(self) -> bool:
        """Whether ``optimizer.step()`` has anything to do."""
        if hasattr(self._optimizer, "found_inf"):
            raise ValueError(_SCALER)
        self._attach()
        return any(param.grad is not None for param in self._params())


def _living_instances(*classes: type) -> list[Any]:
    """An instance refers to its class, so the collector can find them without a Python loop over every object."""
    family = list(classes)
    for member in family:
        family += type.__subclasses__(member)
    frozen = gc.get_freeze_count()
    gc.unfreeze()  # the collector leaves out what is frozen
    referrers = gc.get_referrers(*family)
    if frozen:
        gc.freeze()
    return [each for each in referrers if issubclass(type(each), classes)]


def _find_obstacle(params: list[Tensor], scalers: bool) -> str | None:
    fsdp = getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", None)
    wrappers = (torch.nn.parallel.DistributedDataParallel, *filter(None, [fsdp]))
    own = set(map(id, params))
    for each in _living_instances(*wrappers, torch.amp.GradScaler):
        if isinstance(each, wrappers):
            if not own.isdisjoint(map(id, each.parameters())):
                return _RANKS.format(type(each).__name__)
        elif scalers and getattr(each, "_scale", None) is not None:
            return f"{_SCALER}. (This process has a GradScaler that has scaled a loss; delete it if it is not in use.)"
    return None
