"""What a step that is being recorded into a CUDA graph must refuse or point out."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from leanstep import _native


def check_capture(
    rule: str, options: Sequence[Sequence[float | Tensor]], devices: Collection[torch.device], nonfinite: str
) -> None:
    """Raises ValueError if a replay could not do what ``step()`` does, and warns if it would ignore a new lr.

    Args:
        options: those of each group that steps, in the order of the rule's option names.
    """
    if nonfinite == "raise":
        raise ValueError('nonfinite="raise" waits for the GPU, so it cannot be captured in a graph. Use "skip_step"')
    recorded = torch.device("cuda", torch.cuda.current_device())
    if others := sorted(str(device) for device in devices if device != recorded):
        raise ValueError(
            f"the graph records only the work on {recorded}, so the parameters on {', '.join(others)} would step now "
            "and never in a replay. Give them to another optimizer, and step that one outside the graph"
        )
    for values in options:
        named = dict(zip(_native.option_names(rule), values, strict=True))
        lr = named["lr"]
        if not (isinstance(lr, Tensor) and lr.is_cuda) and not named.get("relative_step"):
            warnings.warn(
                f"lr is frozen at {float(lr):g} in this CUDA graph, whatever a scheduler does later. To change it "
                'between replays, pass lr=torch.tensor(..., device="cuda") and update that tensor in place',
                stacklevel=1,
            )
            return
