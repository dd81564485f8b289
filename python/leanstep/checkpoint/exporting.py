"""``export_state_dict``: fp32 state in the layout of the optimizer that a class follows."""

from __future__ import annotations

import copy
import warnings
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from leanstep import _state
from leanstep._shards import is_dtensor
from leanstep.checkpoint.loading import labelled
from leanstep.checkpoint.own import stamp
from leanstep.checkpoint.source import Entries

if TYPE_CHECKING:
    from leanstep.optim.base import Optimizer

_TORCH_RULES = ("adam", "sgd", "rmsprop", "adagrad")
_HINTS = {"foreach": None, "fused": None, "capturable": False, "differentiable": False}
_SETTINGS = (
    *("state_bits", "min_quantized_size", "master_bits", "nonfinite", "nonfinite_patience", "seed"),
    *("amsgrad", "set_grad_none", *stamp("")),
)
# Options that the followed optimizer does not have, with the value at which they have no effect.
_OURS_ALONE = {
    "max_grad_norm": None,
    "maximize": False,
    "adam_w_mode": True,
    "max_weight_norm": None,
    "warmup_steps": 10_000,
}


def _group(rule: str, live: Entries, lost: set[str]) -> dict[str, Any]:
    kept = ("maximize", "amsgrad") if rule in _TORCH_RULES else ("max_grad_norm",) if rule == "lamb" else ()
    dropped = {"params", *_HINTS, *_SETTINGS, *_OURS_ALONE}.difference(kept)
    group = copy.deepcopy({name: value for name, value in live.items() if name not in dropped})
    lost.update(name for name, off in _OURS_ALONE.items() if name in dropped and live.get(name, off) != off)
    if rule in _TORCH_RULES:
        group.update(_HINTS)
    elif rule == "lamb":
        group["always_adapt"] = group.pop("use_nvlamb") or group["always_adapt"]
    elif rule == "adafactor":
        if group["relative_step"]:
            group["lr"] = None
        elif group["warmup_init"]:
            lost.add("warmup_init")
            group["warmup_init"] = False
        if not isinstance(group["beta1"], Tensor) and group["beta1"] == 0:
            group["beta1"] = None
    return group


def _moments(optimizer: Optimizer, group: dict[str, Any], param: Tensor, label: str) -> tuple[int, dict[str, Tensor]]:
    """The step count, and fresh fp32 moments for the group's present options."""
    specs = optimizer._specs({**group, "state_bits": 32}, param, label)
    specs = [
        spec._replace(name="square_avg" if spec.name == "variance" else spec.name, fill=0.0)
        for spec in specs
        if spec.name in _state.moment_names(specs)
    ] + [spec for spec in specs if spec.name == "step"]
    if old := optimizer.state.get(param):
        state = _state.conform(old, specs, param, 0, complete=False)
    else:
        state = _state.allocate([s._replace(fill=group["initial_accumulator_value"]) for s in specs], param, 0)
        state["step"].zero_()
    return int(state["step"]), {name: _portable(state[name], param) for name in _state.moment_names(specs)}


def _portable(moment: Tensor, param: Tensor) -> Tensor:
    """Off the GPU, where it would take four times the room, and with the strides that torch's fused steps assume."""
    if is_dtensor(moment):
        return moment
    if moment.shape == param.shape and moment.stride() != param.stride():
        return torch.empty_like(param, dtype=torch.float32, device="cpu").copy_(moment)
    return moment.cpu()


def _state_for(rule: str, step: int, moments: dict[str, Tensor]) -> dict[str, Any]:
    if rule in ("sgd", "lars"):  # a buffer is what tells them that the first step is over
        return dict(moments) if step > 0 else {}
    if rule in ("lion", "lamb"):
        return dict(moments)
    if rule == "adafactor":
        return {"step": step, "RMS": 0, **moments}  # each step computes RMS before it reads it
    if rule == "ademamix":
        both = torch.stack([moments["exp_avg"], moments["exp_avg_slow"]]).contiguous()
        return {"step": step, "state1": both, "state2": moments["exp_avg_sq"].contiguous()}
    return {"step": torch.tensor(float(step), dtype=torch.float32, device="cpu"), **moments}


@torch.no_grad()
def export(optimizer: Optimizer, layout: str) -> dict[str, Any]:
    if layout != "torch":
        raise ValueError(f'there is no layout {layout!r}. Use "torch", or state_dict() for leanstep\'s own')
    rule, lost = optimizer._rule, set[str]()
    groups = [{**_group(rule, live, lost), "params": []} for live in optimizer.param_groups]
    states = {}
    for number, position, param, label in labelled(optimizer):
        groups[number]["params"].append(position)
        old = optimizer.state.get(param)
        if not old and not (rule == "adagrad" and param.requires_grad):  # torch's Adagrad has state from the start
            continue
        try:
            step, moments = _moments(optimizer, optimizer.param_groups[number], param, label)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{label}: {error}") from None
        if state := _state_for(rule, step, moments):
            states[position] = state
        if rule == "lamb":  # timm counts a group's steps together
            groups[number]["step"] = max(step, groups[number].get("step", 0))
        if old and "residual" in old:
            lost.add("master_bits")
    if lost:
        message = f"export_state_dict: the other optimizer has no {', '.join(sorted(lost))}, and goes on without"
        warnings.warn(message, stacklevel=4)
    return {"state": states, "param_groups": groups}
