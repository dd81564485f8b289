"""What building an optimizer takes beyond calling its class.

Two entries of `optim_args` are switches: functions of an optimizer, and not keywords. And Muon needs other groups.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import torch

from leanstep._groups import Group, params_of
from leanstep.backward import BackwardHandle, OffloadHandle
from leanstep.backward.hooks import GradientHooks
from leanstep.optim.muon import Muon, without_outer_layers

if TYPE_CHECKING:
    from transformers import TrainingArguments

SWITCHES: dict[str, type[GradientHooks]] = {handle.name: handle for handle in (OffloadHandle, BackwardHandle)}


def check_switches(args: TrainingArguments, kwargs: Mapping[str, Any]) -> None:
    """Raises for a training argument that would be wrong, or have no effect, with a switch that is on."""
    for name, handle in SWITCHES.items():
        if not isinstance(value := kwargs.get(name, False), bool):
            raise TypeError(f"{name} is {value!r}, but must be true or false")
        if value and (args.deepspeed or getattr(args, "deepspeed_plugin", None)):
            raise handle.refusal("DeepSpeed")
        if value and (args.fsdp or args.world_size > 1):
            raise handle.refusal("FSDP" if args.fsdp else f"{args.world_size} processes")
    if not kwargs.get("step_in_backward"):
        return
    if kwargs.get("offload_gradients"):
        raise ValueError("step_in_backward leaves no gradients for offload_gradients to move. Choose one of them")
    if args.max_grad_norm:
        raise ValueError(
            f"step_in_backward cannot work with Trainer's max_grad_norm={args.max_grad_norm} (its default is 1.0), "
            "which needs every gradient before any is applied. Set max_grad_norm=0, or use offload_gradients=True"
        )
    if args.fp16:
        raise ValueError(
            "step_in_backward cannot work with Trainer's fp16, whose loss scaling needs every gradient before any is "
            "applied. Use bf16, or offload_gradients=True"
        )


def class_for_trainer(
    cls: Any, kwargs: Mapping[str, Any], model: torch.nn.Module | None
) -> type[torch.optim.Optimizer]:
    """What to give Trainer as the class, so that it can be called with Trainer's groups and these keywords."""
    if SWITCHES.keys().isdisjoint(kwargs) and cls is not Muon:
        return cast(type[torch.optim.Optimizer], cls)

    class Builder(torch.optim.Optimizer):
        """Calling it gives an instance of `cls`. Trainer takes nothing but a subclass of Optimizer."""

        def __new__(_, groups: Any, **kwargs: Any) -> Any:
            chosen = [handle for name, handle in SWITCHES.items() if kwargs.pop(name, False)]
            optimizer = cls(_for_muon(groups, model) if cls is Muon else groups, **kwargs)
            for kind in chosen:
                if isinstance(handle := kind(optimizer), BackwardHandle):
                    handle.only_for_accelerate = True
            return optimizer

    Builder.__name__ = cls.__name__
    return Builder


def _for_muon(groups: Sequence[Group], model: torch.nn.Module | None) -> list[Group]:
    if model is None or {*map(id, model.parameters())}.isdisjoint(map(id, params_of(groups))):
        raise ValueError(
            "Muon needs the model that is being trained, to find its embeddings and output layer. Pass model= to "
            'leanstep.hf.optimizer, or call leanstep.hf.register() and set optim="leanstep_muon"'
        )
    return without_outer_layers(groups, model)
