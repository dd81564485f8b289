"""One parameter's state: allocating it, reading it as fp32, and converting it between layouts."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanstep._shards import distribute_like, local
from leanstep.quantization import encode_into, format_of

HEADER = "_header"
_BOOKKEEPING = ("step", "residual")

State = dict[str, Any]


class Spec(NamedTuple):
    """One tensor of the state, as the C++ library describes it. Shapes are this rank's."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    fill: float
    by_row: bool


def _is_moment(name: str) -> bool:
    return name not in _BOOKKEEPING and not name.endswith(HEADER)


def moment_names(specs: Sequence[Spec]) -> list[str]:
    return [spec.name for spec in specs if _is_moment(spec.name)]


def moments_in(state: Mapping[str, Any]) -> list[str]:
    return [name for name, value in state.items() if isinstance(value, Tensor) and _is_moment(name)]


def allocate(specs: Sequence[Spec], param: Tensor, key: int) -> State:
    """The state before a first step."""
    state: State = {}
    with torch.inference_mode(False):
        for spec in specs:
            part = torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device=param.device).fill_(spec.fill)
            state[spec.name] = part if spec.name == "step" else distribute_like(part, param, by_row=spec.by_row)
    state["key"] = key
    return state


def _is_ratio(state: Mapping[str, Any], name: str) -> bool:
    return name + HEADER in state and format_of(state[name].dtype, state[name + HEADER].shape) == "ratio8"


def decode(state: Mapping[str, Any], name: str) -> Tensor:
    """This rank's part of a moment, as float32. It may share memory with the state."""
    stored = local(state[name])
    if name + HEADER not in state:
        if not stored.is_floating_point():
            raise ValueError(f"{name} is {stored.dtype}, and has no {name + HEADER}")
        return stored.float()
    second = decode(state, "exp_avg_sq") if _is_ratio(state, name) and name != "exp_avg_sq" else None
    values: Tensor = torch.ops.leanstep.dequantize(stored, local(state[name + HEADER]), second)
    return values


def encode(state: State, specs: Sequence[Spec], read: Callable[[str], Tensor | None]) -> None:
    """Writes ``read(name)``, which must be finite, into each moment of allocated state. None leaves one as it is."""
    for name in sorted(moment_names(specs), key=lambda name: _is_ratio(state, name)):  # a ratio needs the others
        values = read(name)
        if values is None:
            continue
        stored = local(state[name])
        if values.shape != stored.shape:
            raise ValueError(f"{name} has the shape {tuple(values.shape)} instead of {tuple(stored.shape)}")
        if name + HEADER in state:
            second = decode(state, "exp_avg_sq") if _is_ratio(state, name) else None
            encode_into(stored, local(state[name + HEADER]), values.to(stored.device), second)
        else:
            stored.copy_(values)


def _fits(stored: object, spec: Spec) -> bool:
    return isinstance(stored, Tensor) and stored.dtype == spec.dtype and local(stored).shape == spec.shape


def is_ready(state: Mapping[str, Any], specs: Sequence[Spec], param: Tensor) -> bool:
    """Whether the state can be used as it is."""
    if state.keys() != {"key", *(spec.name for spec in specs)}:
        return False
    return all(_fits(state[spec.name], spec) and state[spec.name].device == param.device for spec in specs)


def conform(old: Mapping[str, Any], specs: Sequence[Spec], param: Tensor, key: int, *, complete: bool) -> State:
    """New state with the layout of ``specs`` and the contents of ``old``, which is not changed.

    Where the formats agree, the codes are copied as they are, strides included, so a run continues bit for bit.
    Otherwise the moments are converted through fp32. With ``complete``, a moment that ``old`` lacks is an error;
    without, it starts afresh.
    """
    names = moment_names(specs)
    required = ["step", *names] if complete else ["step"]
    if missing := [name for name in required if name not in old]:
        raise ValueError(f"the state lacks {', '.join(missing)}")
    if wrong := [name for name in names if name in old and not isinstance(old[name], Tensor)]:
        raise ValueError(f"{wrong[0]} is {type(old[wrong[0]]).__name__} instead of a tensor")

    stored = [spec for spec in specs if spec.name not in _BOOKKEEPING]
    same_formats = all(_fits(old.get(spec.name), spec) for spec in stored)
    if same_formats and (coded := [name for name in names if name + HEADER in old]):
        # A header describes the codes in their order in memory, so that order has to stay.
        strides = local(old[coded[0]]).stride()
        shaped = {*names, "residual"}
        specs = [
            spec._replace(strides=strides) if spec.name in shaped and spec.shape == local(param).shape else spec
            for spec in specs
        ]
    state = allocate(specs, param, old.get("key", key))
    state["step"].fill_(int(old["step"]))
    if same_formats:
        for spec in stored:
            local(state[spec.name]).copy_(local(old[spec.name]))
    else:
        encode(state, specs, lambda name: decode(old, name) if name in old else None)

    if "residual" in state and isinstance(old.get("residual"), Tensor):
        _copy_residual(local(state["residual"]), local(old["residual"]))
    return state


def _copy_residual(new: Tensor, old: Tensor) -> None:
    """Both widths hold a signed fraction of the weight's last place."""
    if old.shape != new.shape or old.dtype not in (torch.int8, torch.int16):
        raise ValueError(f"residual is {old.dtype} of the shape {tuple(old.shape)}, which does not fit the parameter")
    if old.dtype == new.dtype:
        new.copy_(old)
    else:
        new.copy_(old >> 8 if new.dtype == torch.int8 else old.to(torch.int16) << 8)
