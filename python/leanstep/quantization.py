"""The state formats as tensor functions, and the ops ``leanstep::quantize`` and ``leanstep::dequantize``."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any, Literal, TypeVar, cast

import torch
from torch import Tensor

from leanstep import _native
from leanstep._devices import execution_on, require_kernels

Array = TypeVar("Array")  # a tensor or a NumPy array

_FORMATS = _native.Format.__members__


def _header_words(format: str) -> int:
    return _native.header_shape(_FORMATS[format], [1])[2]


def _code_dtype(format: str) -> torch.dtype:
    return cast(torch.dtype, getattr(torch, _native.code_dtype(_FORMATS[format])))


_FORMAT_BY_LOOK = {(_code_dtype(name), _header_words(name)): name for name in _FORMATS}


def format_of(code_dtype: torch.dtype, header_shape: Sequence[int]) -> str:
    """The name of a stored tensor's format, such as ``"square8"``."""
    name = _FORMAT_BY_LOOK.get((code_dtype, header_shape[2])) if len(header_shape) == 3 else None
    if name is None:
        raise ValueError(f"no format has {code_dtype} codes and a header of the shape {tuple(header_shape)}")
    return name


def _float32_like(codes: Tensor) -> Tensor:
    return torch.empty_strided(codes.shape, codes.stride(), dtype=torch.float32, device=codes.device)


def laid_out_like(values: Tensor, codes: Tensor) -> Tensor:
    """``values`` as float32 with the strides of ``codes``, copied only if necessary."""
    if values.shape != codes.shape or (values.dtype == torch.float32 and values.stride() == codes.stride()):
        return values  # the library reports a wrong shape
    return _float32_like(codes).copy_(values)


def encode_into(
    codes: Tensor, header: Tensor, values: Tensor, second_moment: Tensor | None, seed: int | None = None, step: int = 0
) -> None:
    """Quantizes into existing tensors, whose dtype, shape and strides give the format. Values must be finite."""
    second = None if second_moment is None else laid_out_like(second_moment, codes)
    format = _FORMATS[format_of(codes.dtype, header.shape)]
    _native.quantize(
        format, laid_out_like(values, codes), codes, header, second, seed, step, execution_on(codes.device)
    )


def _new_codes(values: Tensor, format: str, *_: Any) -> tuple[Tensor, Tensor]:
    if format not in _FORMATS:
        raise ValueError(f"there is no format {format!r}: choose from {', '.join(_FORMATS)}")
    header_shape = _native.header_shape(_FORMATS[format], [int(size) for size in values.shape])
    return values.new_empty(values.shape, dtype=_code_dtype(format)), values.new_empty(header_shape, dtype=torch.int32)


def _quantize(
    values: Tensor, format: str, second_moment: Tensor | None, seed: int | None, step: int
) -> tuple[Tensor, Tensor]:
    codes, header = _new_codes(values, format)
    encode_into(codes, header, values, second_moment, seed, step)
    return codes, header


def _dequantize(codes: Tensor, header: Tensor, second_moment: Tensor | None) -> Tensor:
    values = _float32_like(codes)
    second = None if second_moment is None else laid_out_like(second_moment, codes)
    format = _FORMATS[format_of(codes.dtype, header.shape)]
    _native.dequantize(format, values, codes, header, second, execution_on(codes.device))
    return values


torch.library.define(
    "leanstep::quantize", "(Tensor values, str format, Tensor? second_moment, int? seed, int step) -> (Tensor, Tensor)"
)
torch.library.impl("leanstep::quantize", "default", _quantize)
torch.library.register_fake("leanstep::quantize", _new_codes)
torch.library.define("leanstep::dequantize", "(Tensor codes, Tensor header, Tensor? second_moment) -> Tensor")
torch.library.impl("leanstep::dequantize", "default", _dequantize)
torch.library.register_fake("leanstep::dequantize", lambda codes, header, second_moment: _float32_like(codes))


def _as_tensor(array: object, name: str) -> Tensor:
    numpy = sys.modules.get("numpy")
    if not isinstance(array, Tensor):
        if numpy is None or not isinstance(array, numpy.ndarray):
            raise TypeError(f"{name} must be a tensor or a NumPy array, not {type(array).__name__}")
        native = array.dtype.newbyteorder("=")
        usable = array.flags.writeable and all(stride >= 0 for stride in array.strides) and array.dtype == native
        return torch.from_numpy(array if usable else array.astype(native, order="C"))
    if array.layout != torch.strided:
        raise TypeError(f"{name} is sparse. Call to_dense() on it first")
    if not torch.compiler.is_compiling():
        require_kernels(array.device, name)
    return array.detach()


def _as_moment(array: object, name: str, *, signed: bool) -> Tensor:
    values = _as_tensor(array, name)
    if values.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise TypeError(f"{name} is {values.dtype}. Cast it to float32 first")
    if not torch.compiler.is_compiling() and values.numel() > 0:
        lowest, highest = torch.aminmax(values)
        if not (lowest.isfinite() and highest.isfinite()):
            raise ValueError(f"{name} has non-finite elements (NaN or infinity). Replace them first")
        if not signed and lowest < 0:
            raise ValueError(f"{name} has negative elements, which a second moment cannot have")
    return values


def _like(result: Tensor, given: Array) -> Array:
    return cast(Array, result if isinstance(given, Tensor) else result.numpy())


def quantize(
    values: Array,
    format: Literal["signed", "square", "ratio"] = "signed",
    *,
    bits: int = 8,
    second_moment: Array | None = None,
    seed: int | None = None,
    step: int = 0,
) -> tuple[Array, Array]:
    """Stores ``values`` as an optimizer stores a moment, and returns ``(codes, header)``.

    Args:
        values: a finite tensor or NumPy array. Checking that it is finite waits for a GPU.
        format: ``"signed"`` for any values, ``"square"`` for a second moment, or ``"ratio"`` for a first moment that
            is stored relative to ``second_moment`` (and becomes zero where that is zero).
        bits: 8, or 16 for ``"signed"`` and ``"square"``.
        seed: None rounds to nearest. An integer rounds without bias, with the noise that an optimizer uses at ``step``.
    """
    name = f"{format}{bits}"
    if name not in _FORMATS:
        raise ValueError(f"there is no format={format!r} with bits={bits}: choose from {', '.join(_FORMATS)}")
    if seed is None and step != 0:
        raise ValueError("step selects the rounding noise, so it needs a seed")
    second = None if second_moment is None else _as_moment(second_moment, "second_moment", signed=False)
    tensor = _as_moment(values, "values", signed=format != "square")
    codes, header = torch.ops.leanstep.quantize(tensor, name, second, seed, step)
    return _like(codes, values), _like(header, values)


def dequantize(codes: Array, header: Array, *, second_moment: Array | None = None) -> Array:
    """The float32 values of what :func:`quantize` returned, or of a moment in an optimizer's state."""
    second = None if second_moment is None else _as_moment(second_moment, "second_moment", signed=False)
    return _like(torch.ops.leanstep.dequantize(_as_tensor(codes, "codes"), _as_tensor(header, "header"), second), codes)
