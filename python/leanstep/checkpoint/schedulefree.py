"""The layout of schedulefree, which keeps z itself, and counts the steps of a whole group."""

from typing import Any

import torch
from torch import Tensor

from leanstep import _state
from leanstep.checkpoint.source import Entries

# z − y cannot be known while loading, as the weights may be loaded later. So z waits in the state under this name,
# until the optimizer next uses the state.
PENDING = "z"
GROUP_COUNTS = ("k", "weight_sum", "lr_max")


def share_of_gap(group: Entries) -> float:
    """z − y, as a share of z minus the weights in the group's mode."""
    return 1.0 if group["train_mode"] else float(group["betas"][0])


def read(state: Entries, group: Entries) -> dict[str, Any]:
    for name, holder in (*((name, group) for name in GROUP_COUNTS), ("z", state), ("exp_avg_sq", state)):
        if name not in holder:
            raise ValueError(f"the state lacks {name}")
    z = _state.plain_tensor(state["z"], "z")
    _state.check_values(z, "z", signed=True)
    if z.shape != _state.plain_tensor(state["exp_avg_sq"], "exp_avg_sq").shape:
        raise ValueError(f"z has the shape {tuple(z.shape)}, unlike exp_avg_sq")
    sums = {"weight_sum": float(group["weight_sum"]), "lr_max": max(float(group["lr_max"]), 0.0)}
    scalars = {name: torch.tensor(value, dtype=torch.float64, device="cpu") for name, value in sums.items()}
    return {**state, **scalars, "step": group["k"], "z_minus_y": torch.zeros_like(state["z"])}


def export(step: int, moments: dict[str, Tensor], param: Tensor, group: dict[str, Any]) -> dict[str, Any]:
    """One parameter's state. ``group`` gets its counts, if it has taken the most steps so far."""
    if step >= group["k"]:
        group.update(k=step, **{name: float(moments[name]) for name in GROUP_COUNTS[1:]})
    gap = moments["z_minus_y"]
    return {"z": param.detach().to(gap.device) + gap / share_of_gap(group), "exp_avg_sq": moments["exp_avg_sq"]}
