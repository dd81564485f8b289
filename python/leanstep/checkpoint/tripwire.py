"""Makes torch.optim raise at its first step on a state dict that holds codes, which it would take for values.

torch's loader checks nothing about the state, and a new entry would keep older distributed checkpoints from loading.
But it adopts the saved groups. So those get options that mean nothing new to leanstep, and that torch cannot run:

- ``fused=True`` with ``maximize`` as 0 or 1. torch's fused kernels accept only a bool.
- ``foreach=True`` for RMSprop, which has no fused kernel. That path refuses the int64 step count.
- One option inside a list, for Muon and CAME, which have neither path.

prodigyopt and schedulefree need none of this, as they miss entries in leanstep's groups.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from leanstep import _state, _torch
from leanstep.checkpoint.source import Entries

_HINTS = ("fused", "foreach", "capturable", "differentiable")
_IN_A_LIST = {"muon": "ns_steps", "came": "clip_threshold"}


def arm(groups: Iterable[dict[str, Any]], states: Iterable[object], *, distributed: bool = False) -> None:
    """Edits the groups of a state dict, if any of these states has codes. Plain fp32 state is right for torch too."""
    if not any(str(name).endswith(_state.HEADER) for state in states if isinstance(state, Mapping) for name in state):
        return
    for group in groups:
        group.update(fused=True, maximize=int(bool(group.get("maximize"))))
        if (name := _IN_A_LIST.get(group.get("leanstep_rule", ""))) and not isinstance(group[name], list):
            group[name] = [group[name]]
        if group.get("leanstep_rule") == "rmsprop":
            # A distributed loader casts the step count to a float, but foreach also refuses to be differentiable.
            distributed = distributed or _torch.is_in_distributed_checkpoint()
            group.update(foreach=True, fused=None, capturable=False, differentiable=distributed)


def disarmed(group: Entries) -> Entries:
    """A saved group without what ``arm`` wrote, so that the live optimizer keeps its own hints."""
    for name in _IN_A_LIST.values():
        if isinstance(group.get(name), list) and len(group[name]) == 1:
            group = {**group, name: group[name][0]}
    if type(group.get("maximize")) is not int or not (group.get("fused") or group.get("foreach")):
        return group
    return {**{name: value for name, value in group.items() if name not in _HINTS}, "maximize": bool(group["maximize"])}
