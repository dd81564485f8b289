"""Loading and exporting optimizer state."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from leanstep import _state
from leanstep._step.monitor import label_of
from leanstep.errors import CheckpointError

if TYPE_CHECKING:
    from leanstep.optim.base import Optimizer

FORMAT_VERSION = 1


def stamp(rule: str) -> dict[str, Any]:
    """The entries that mark a group as leanstep's. Distributed checkpoints keep nothing outside groups and state."""
    return {"leanstep_rule": rule, "leanstep_format": FORMAT_VERSION}


def load(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    groups, states, position = [], {}, 0
    for live, saved in zip(optimizer.param_groups, state_dict["param_groups"], strict=True):
        group = {**live, **saved, "params": live["params"]}
        groups.append(group)
        for param, index in zip(live["params"], saved["params"], strict=True):
            label = label_of(position, None)
            if old := state_dict["state"].get(index):
                try:
                    states[param] = _state.conform(
                        old, optimizer._specs(group, param, label), param, position, complete=True
                    )
                except (TypeError, ValueError) as error:
                    raise CheckpointError(f"{label}: {error}") from None
            position += 1
    for live, group in zip(optimizer.param_groups, groups, strict=True):
        live.update(group)
    optimizer.state.clear()
    optimizer.state.update(states)
    optimizer._settled.clear()
