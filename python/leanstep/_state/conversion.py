"""Reading a parameter's state as fp32, and converting it to another layout."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from leanstep._shards import is_dtensor, local, shard_of
from leanstep._state.checks import STAND_INS, check, plain_tensor, whole_number
from leanstep._state.layout import (
    HEADER,
    LARGEST_KEY,
    Spec,
    State,
    allocate,
    format_in,
    moment_names,
    moments_in,
    permutation,
)
from leanstep.quantization import code_shape, encode_into


def decode(state: Mapping[str, Any], name: str, weight: Tensor) -> Tensor:
    """A moment of the plain tensor ``weight``, as float32 on its device. It may share memory with the state."""
    stored, format = local(state[name]).detach().to(weight.device), format_in(state, name)
    if format == "float32":
        return stored.float()
    # A header describes the codes in their order in memory, which is not in their strides if a tool has packed them.
    dims = permutation(stored.shape, whole_number(state.get("order"), "order"))
    codes = stored.permute(dims).contiguous().permute([dims.index(dim) for dim in range(len(dims))])
    header = local(state[name + HEADER]).to(codes.device).contiguous()
    second = decode(state, "exp_avg_sq", weight) if format.startswith("ratio") and name != "exp_avg_sq" else None
    values: Tensor = torch.ops.leanstep.dequantize(codes, header, second, list(weight.shape))
    return values


def _read(state: Mapping[str, Any], name: str, weight: Tensor) -> Tensor | None:
    """``decode`` for a moment that the state may hold in another form, or not at all."""
    if name in state:
        return decode(state, name, weight)
    if STAND_INS.get(name) not in state:
        return None
    other = decode(state, STAND_INS[name], weight)
    if "grad_avg" not in state:
        return other
    squared_mean = decode(state, "grad_avg", weight).square()
    if name == "square_avg":
        return squared_mean.add_(other).clamp_(max=torch.finfo(torch.float32).max)
    # The difference says nothing below the rounding error of its terms, and a variance of zero would blow up a step.
    return torch.maximum(other - squared_mean, other * torch.finfo(torch.float32).eps)


def _is_stored_alike(old: Mapping[str, Any], new: State, name: str) -> bool:
    if name not in old or (format := format_in(old, name)) != format_in(new, name):
        return False
    if format.startswith("ratio") and not _is_stored_alike(old, new, "exp_avg_sq"):
        return False
    return format == "float32" or whole_number(old["order"], "order") == new["order"]


def own_rows(state: Mapping[str, Any], specs: Sequence[Spec], param: Tensor) -> Mapping[str, Any]:
    """The part of a whole tensor's state that belongs to this rank's shard. Any other state comes back as it is."""
    shard = shard_of(param, "the parameter")
    if shard is None or not isinstance(state, Mapping):
        return state
    by_name = {spec.name: spec for spec in specs}
    halved = code_shape("signed4", param.shape)  # a narrow tensor's 4-bit codes may have half its rows
    whole = [
        name
        for name in (*moments_in(state), "residual")
        if isinstance(value := state.get(name), Tensor) and not is_dtensor(value)
        if value.shape[:1] == (shard.total_rows,) or (name + HEADER in state and value.shape == halved)
        if name not in by_name or by_name[name].by_row
    ]
    part = dict(state)
    if any(name + HEADER in state and name + HEADER not in by_name for name in whole):
        # The blocks may run across rows, as those of a narrow tensor do.
        unsharded = [s._replace(shape=(shard.total_rows, *s.shape[1:])) if s.by_row else s for s in specs]
        check(state, unsharded, param.shape, complete=True)
        part = {name: value for name, value in state.items() if name in ("step", "key", "residual")}
        weight = torch.empty((), device=param.device).expand(param.shape)
        for name in moment_names(specs):
            values = _read(state, name, weight)
            part[name] = torch.zeros(param.shape, device=param.device) if values is None else values
            whole += [name] if name not in state else []
    for name in (*whole, *(name + HEADER for name in whole)):
        if name in part and plain_tensor(part[name], name).ndim > 0:
            part[name] = part[name][shard.first_row : shard.first_row + local(param).shape[0]]
    return part


@torch.no_grad()
def convert(old: Mapping[str, Any], specs: Sequence[Spec], param: Tensor, key: int) -> State:
    """``conform`` for state that has been checked."""
    new = allocate(specs, param, whole_number(old.get("key", key), "key", LARGEST_KEY))
    new["step"].fill_(whole_number(old["step"], "step"))
    for name in moment_names(specs):
        if _is_stored_alike(old, new, name):
            for part in new.keys() & {name, name + HEADER}:
                local(new[part]).copy_(local(old[part]))
        elif (values := _read(old, name, local(param))) is None:
            continue
        elif name + HEADER in new:
            # Against v before it is rounded, as in a step: that keeps the update, where keeping m could inflate it.
            second = _read(old, "exp_avg_sq", local(param)) if format_in(new, name).startswith("ratio") else None
            encode_into(local(new[name]), local(new[name + HEADER]), values, second)
        else:
            local(new[name]).copy_(values)
    if "residual" in new and "residual" in old:
        _copy_residual(local(new["residual"]), local(old["residual"]))
    return new


def conform(old: Mapping[str, Any], specs: Sequence[Spec], param: Tensor, key: int, *, complete: bool) -> State:
    """New state with the layout of ``specs`` and the contents of ``old``, which is checked and is not changed.

    Where the formats and the order in memory agree, the codes are copied as they are, so a run continues bit for bit.
    Other moments are converted through fp32, one at a time. With ``complete``, a moment that ``old`` has lost is an
    error; without, it starts afresh.
    """
    old = own_rows(old, specs, param)
    check(old, specs, local(param).shape, complete=complete)
    return convert(old, specs, param, key)


def _copy_residual(new: Tensor, old: Tensor) -> None:
    """Both widths hold a signed fraction of the weight's last place."""
    if old.dtype == new.dtype:
        new.copy_(old)
    else:
        new.copy_(old >> 8 if new.dtype == torch.int8 else old.to(torch.int16) << 8)
