"""Checks on state that comes from outside. They raise ValueError or TypeError, and the caller names the parameter."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from leanstep import _native
from leanstep._shards import local
from leanstep._state.headers import damaged_blocks
from leanstep._state.layout import (
    HEADER,
    LARGEST_KEY,
    RESIDUAL_DIGITS,
    Spec,
    format_in,
    formats_record,
    moment_names,
    moments_in,
    permutation,
)
from leanstep.quantization import code_shape

_SECOND_MOMENTS = ("exp_avg_sq", "exp_avg_sq_row", "exp_avg_sq_col", "max_exp_avg_sq", "square_avg", "variance", "sum")
# RMSprop keeps one of these, and each follows from the other and the mean.
STAND_INS = {"variance": "square_avg", "square_avg": "variance"}


def plain_tensor(value: object, name: str) -> Tensor:
    """This rank's part of ``value``, which has to be an ordinary tensor with memory of its own."""
    if type(local(value)) not in (Tensor, torch.nn.Parameter):
        raise TypeError(f"{name} is {type(local(value)).__name__} instead of a plain tensor")
    tensor = local(value)
    if tensor.layout is not torch.strided or tensor.is_meta or tensor.is_nested or tensor.is_quantized:
        raise TypeError(f"{name} is a sparse, nested, quantized or meta tensor instead of a plain one")
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    if tensor.numel() and (tensor.storage_offset() + last) * tensor.element_size() >= tensor.untyped_storage().nbytes():
        raise ValueError(f"{name} has had its memory freed")
    return tensor.detach()


def whole_number(value: object, name: str, largest: int = 2**62) -> int:
    """A count, which may be stored as a float or as a tensor."""
    if isinstance(value, Tensor):
        tensor = plain_tensor(value, name)
        if tensor.numel() != 1:
            raise ValueError(f"{name} has the shape {tuple(tensor.shape)} instead of one element")
        value = tensor.item()
    if isinstance(value, numbers.Real) and not isinstance(value, bool) and value <= largest and not value < 0:
        whole = int(value // 1)  # type: ignore[call-overload]
        if whole == value:
            return int(whole)
    raise ValueError(f"{name} is {value!r}, but must be a whole number from 0 to {largest}")


def check_entries(state: Mapping[str, Any], names: Sequence[str]) -> None:
    """Raises for the edits to live state that torch's dispatcher trips over, before the library can name them."""
    for name in names:
        plain_tensor(state.get(name), name)
    if type(state.get("key")) is not int or abs(state["key"]) > LARGEST_KEY:
        raise ValueError(f"key is {state.get('key')!r} instead of a 64-bit integer")


def check_values(values: Tensor, name: str, *, signed: bool) -> None:
    if not values.is_floating_point():
        raise TypeError(f"{name} is {values.dtype} instead of a floating-point type")
    if values.numel() > 0:
        lowest, highest = torch.aminmax(values.float())
        if not (lowest.isfinite() and highest.isfinite()):
            raise ValueError(f"{name} has non-finite values (NaN or infinity)")
        if not signed and lowest < 0:
            raise ValueError(f"{name} has negative values, which it cannot have")


def _check_shape(tensor: Tensor, name: str, shape: Sequence[int]) -> None:
    if tensor.shape != tuple(shape):
        raise ValueError(f"{name} has the shape {tuple(tensor.shape)} instead of {tuple(shape)}")


def _check_moment(state: Mapping[str, Any], name: str, shape: Sequence[int]) -> None:
    stored = plain_tensor(state[name], name)
    if name + HEADER not in state:
        _check_shape(stored, name, shape)
        format_in(state, name)
        check_values(stored, name, signed=name not in _SECOND_MOMENTS)
        return
    header = plain_tensor(state[name + HEADER], name + HEADER)
    if header.dtype != torch.int32:
        raise TypeError(f"{name + HEADER} is {header.dtype} instead of torch.int32")
    try:
        format = format_in(state, name)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
    _check_shape(stored, name, code_shape(format, shape))
    if format.startswith("square") != (name in _SECOND_MOMENTS):
        raise ValueError(f"{name} cannot have the format {format}")
    if format.startswith("ratio") and "exp_avg_sq" + HEADER not in state:
        raise ValueError(f"{name} is stored relative to the codes of exp_avg_sq, which the state lacks")
    _check_shape(header, name + HEADER, _native.header_shape(_native.Format[format], list(shape)))
    if "order" not in state:
        raise ValueError("the state lacks order, without which its codes cannot be read")
    codes = stored.permute(permutation(shape, whole_number(state["order"], "order")))
    if (
        codes.numel() > 0
        and (damaged := damaged_blocks(format, codes, header.to(codes.device), math.prod(shape))).any()
    ):
        row, block = damaged.nonzero()[0].tolist()
        raise ValueError(f"{name + HEADER} is damaged in {int(damaged.sum())} blocks, first at [{row}, {block}]")


def _check_record(state: Mapping[str, Any], used: Sequence[str]) -> None:
    recorded, found = whole_number(state["formats"], "formats"), formats_record(state, used)
    if recorded != found and recorded != formats_record(state, moments_in(state)):
        raise ValueError(
            f"the state was saved with the formats {recorded}, but its tensors ({', '.join(used) or 'no moments'}) "
            f"have the formats {found}. One was lost or cast, as happens when a distributed checkpoint is read into an "
            "optimizer with other storage settings or sharding: see docs/checkpoints.md"
        )


def check(state: Mapping[str, Any], specs: Sequence[Spec], shape: Sequence[int], *, complete: bool) -> None:
    """Raises unless ``conform`` can turn ``state`` into the layout ``specs`` for a parameter of this local shape.

    With ``complete``, a moment may be absent only if the state's record shows that it was absent when it was saved:
    an option that needs it was turned on after the parameter's last step.
    """
    if not isinstance(state, Mapping):
        raise TypeError(f"the state is {type(state).__name__} instead of a dict")
    if "step" not in state:
        raise ValueError("the state lacks step")
    whole_number(state["step"], "step")
    whole_number(state.get("key", 0), "key", LARGEST_KEY)

    names = moment_names(specs)
    quantized = {spec.name.removesuffix(HEADER) for spec in specs if spec.name.endswith(HEADER)}
    shapes = {spec.name: shape if spec.name in quantized else spec.shape for spec in specs if spec.name in names}
    for name in names:
        if name not in state and STAND_INS.get(name) in state:
            shapes[STAND_INS[name]] = shapes["grad_avg"] = shapes.pop(name)
    used = [name for name in shapes if name in state]
    for name in used:
        _check_moment(state, name, shapes[name])
    if "residual" in state:
        residual = plain_tensor(state["residual"], "residual")
        _check_shape(residual, "residual", shape)
        if residual.dtype not in RESIDUAL_DIGITS:
            raise TypeError(f"residual is {residual.dtype} instead of torch.int8 or torch.int16")

    missing = [name for name in shapes if name not in state]
    explained = "formats" in state and len(used) == len(moments_in(state))
    if any(name + HEADER in state for name in missing) or (complete and missing and not explained):
        raise ValueError(f"the state lacks {', '.join(missing)}")
    if complete and "formats" in state:
        try:
            _check_record(state, used)
        except ValueError:
            if missing:
                raise ValueError(f"the state lacks {', '.join(missing)}") from None
            raise
