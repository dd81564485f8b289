"""What a parameter's state holds, and the two integers that record how it is laid out.

Tools that move checkpoints about keep values, but not always strides and dtypes: safetensors makes tensors contiguous,
and torch.distributed.checkpoint copies into whatever tensors are live. They do keep integers.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanstep._shards import distribute_like, is_dtensor, local
from leanstep.quantization import format_of

HEADER = "_header"
RECORDS = ("key", "order", "formats")
LARGEST_KEY = 2**63 - 1

# These digits are part of the checkpoint format.
_FORMAT_DIGITS = {
    **{"float32": "1", "square8": "2", "square16": "3", "ratio8": "4", "signed8": "5", "signed16": "6"},
    **{"square4": "92", "ratio4": "94", "signed4": "95"},
}
RESIDUAL_DIGITS = {torch.int8: "7", torch.int16: "8"}

State = dict[str, Any]


class Spec(NamedTuple):
    """One tensor of the state, as the C++ library describes it. Shapes are this rank's."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    fill: float
    by_row: bool


def _is_moment(name: object) -> bool:
    return isinstance(name, str) and name not in ("step", "residual", *RECORDS) and not name.endswith(HEADER)


def moment_names(specs: Sequence[Spec]) -> list[str]:
    return [spec.name for spec in specs if _is_moment(spec.name)]


def moments_in(state: Mapping[str, Any]) -> list[str]:
    return [name for name, value in state.items() if isinstance(value, Tensor) and _is_moment(name)]


def format_in(state: Mapping[str, Any], name: str) -> str:
    """The name of a moment's format, such as ``"square8"`` or ``"float32"``."""
    if name + HEADER in state:
        if not isinstance(state[name + HEADER], Tensor):
            raise TypeError(f"{name + HEADER} is {type(state[name + HEADER]).__name__} instead of a tensor")
        return format_of(state[name].dtype, state[name + HEADER].shape)
    if not state[name].is_floating_point():
        raise ValueError(f"{name} is {state[name].dtype}, and has no {name + HEADER}")
    return "float32"


def formats_record(state: Mapping[str, Any], names: Iterable[str]) -> int:
    """Decimal digits for each of these moments, in alphabetical order, and then for the residual."""
    digits = [_FORMAT_DIGITS[format_in(state, name)] for name in sorted(names)]
    if "residual" in state:
        digits.append(RESIDUAL_DIGITS[state["residual"].dtype])
    return int("".join(digits) or 0)


def _order_record(spec: Spec) -> int:
    """0 for row-major. Otherwise the digits are the dimensions after the first, from outermost to innermost."""
    dims = [dim for dim, size in enumerate(spec.shape) if dim > 0 and size > 1]
    in_memory = sorted(dims, key=lambda dim: -spec.strides[dim])
    return 0 if in_memory == dims else int("".join(map(str, in_memory)))


def permutation(shape: Sequence[int], order: int) -> list[int]:
    """The dimensions from outermost to innermost in memory, under the record ``order``."""
    if order == 0:
        return list(range(len(shape)))
    if sorted(str(order)) != [str(dim) for dim, size in enumerate(shape) if dim > 0 and size > 1]:
        raise ValueError(f"order is {order}, which is no order of the dimensions of the shape {tuple(shape)}")
    inner = [int(digit) for digit in str(order)]
    return [*(dim for dim in range(len(shape)) if dim not in inner), *inner]


def allocate(specs: Sequence[Spec], param: Tensor, key: int) -> State:
    """The state before a first step."""
    state: State = {}
    with torch.inference_mode(False):
        for spec in specs:
            part = torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device=param.device).fill_(spec.fill)
            state[spec.name] = part if spec.name == "step" else distribute_like(part, param, by_row=spec.by_row)
    state["key"] = key
    state["order"] = max(map(_order_record, specs))
    state["formats"] = formats_record(state, moment_names(specs))
    return state


def _fits(state: Mapping[str, Any], spec: Spec, param: Tensor) -> bool:
    stored = state[spec.name]
    if not isinstance(stored, Tensor) or is_dtensor(stored) != (is_dtensor(param) and spec.name != "step"):
        return False
    stored = local(stored)
    if stored.layout is not torch.strided or (stored.dtype, stored.device) != (spec.dtype, param.device):
        return False
    follows_weight = spec.name + HEADER in state or (
        spec.shape == local(param).shape and not spec.name.endswith(HEADER)
    )
    order = state["order"] if follows_weight else 0
    if stored.shape != spec.shape or stored.untyped_storage().nbytes() < stored.nbytes:
        return False
    stride = 1
    for dim in reversed(permutation(spec.shape, order)):
        if spec.shape[dim] > 1 and stored.stride(dim) != stride:
            return stored.numel() == 0
        stride *= spec.shape[dim]
    return True


def is_ready(state: Mapping[str, Any], specs: Sequence[Spec], param: Tensor) -> bool:
    """Whether the state can be used as it is. This reads no tensor's values, so it does not wait for a GPU."""
    if not isinstance(state, Mapping) or state.keys() != {*RECORDS, *(spec.name for spec in specs)}:
        return False
    if not all(type(state[name]) is int for name in RECORDS) or not 0 <= state["key"] <= LARGEST_KEY:
        return False
    try:
        fits = all(_fits(state, spec, param) for spec in specs)
    except ValueError:
        return False
    return fits and state["formats"] == formats_record(state, moment_names(specs))
