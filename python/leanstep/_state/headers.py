"""Whether headers and their codes are ones that the maps in cpp/src/maps can have written.

A grid is judged at the largest code that its block uses: state before a first step has grids that are good for no more.
"""

from __future__ import annotations

import torch
from torch import Tensor

_BLOCK = 256
_OCTAVE = 1 << 23  # a positive float's bits grow by this much when it doubles
_INFINITY = 255 * _OCTAVE
_LARGEST_ROOT = (127 + 65) * _OCTAVE  # v saturates at 2^128
_SMALLEST_ORIGIN = 24 * _OCTAVE


def _unpacked(rows: Tensor, format: str, length: int) -> Tensor:
    """The first ``length`` of each row's 4-bit codes, one to a byte."""
    pairs = rows.view(torch.uint8 if format == "square4" else torch.int8)
    return torch.stack([pairs << 4 >> 4, pairs >> 4], dim=2).flatten(1)[:, :length]


def _extreme_codes(rows: Tensor, format: str) -> tuple[Tensor, Tensor]:
    """The smallest code and the largest magnitude in each block."""
    if format == "square16":
        rows = rows.int().bitwise_and_(0xFFFF)
    whole = rows.shape[1] // _BLOCK
    parts = [rows[:, : whole * _BLOCK].unflatten(1, (whole, _BLOCK)), rows[:, None, whole * _BLOCK :]]
    least = torch.cat([part.amin(2) for part in parts if part.numel()], dim=1).long()
    most = torch.cat([part.amax(2) for part in parts if part.numel()], dim=1).long()
    return least, torch.maximum(most, -least)


def damaged_blocks(format: str, codes: Tensor, header: Tensor, elements: int) -> Tensor:
    """A mask of the shape (rows, blocks a row). ``codes`` is not empty, and is permuted into its order in memory."""
    rows = codes.reshape(header.shape[0], -1)
    least, top = _extreme_codes(
        _unpacked(rows, format, elements // len(rows)) if format.endswith("4") else rows, format
    )
    words = header.long()
    if format in ("ratio4", "signed4"):
        top = torch.maximum(top, 2 * top - 4)  # in spacings
    if format.startswith("ratio"):
        words = torch.stack([words[..., 0] >> 16 & 0xFFFF, words[..., 0] & 0xFFFF], dim=2) << 15  # spacing, eps
        sound = (words < _INFINITY).all(2) & (words[..., 0].int().view(torch.float32) * top).isfinite()
        usable = words[..., 0] >= _OCTAVE
    elif format == "signed4":
        sound = (header.view(torch.float32) * top[..., None]).isfinite().all(2)
        usable = (words >= _OCTAVE).all(2)
    elif format.startswith("signed"):
        origin, spacing = words.unbind(2)
        sound = (origin % _OCTAVE == 0) & (spacing <= _OCTAVE + 1) & (origin + top * spacing < _INFINITY)
        usable = (origin >= _SMALLEST_ORIGIN) & (spacing > 0)
    else:
        low, lower, upper = words.unbind(2)
        fine, coarse = (12, 2) if format == "square4" else (222, 32)
        below_knee = torch.minimum(top - 1, torch.where(lower <= upper, fine, coarse))
        highest = low + below_knee * lower + (top - 1 - below_knee) * upper
        # With 4 or 8 bits, equal spacings promise that no code is zero. With 16 there is only one segment.
        spacings = (lower != upper) | (least > 0) | (words == 0).all(2) if format != "square16" else lower == upper
        sound = (low < _INFINITY) & spacings
        usable = (low >= _OCTAVE) & (lower > 0) & (upper > 0) & (highest <= _LARGEST_ROOT)
    return ~(sound & (words >= 0).all(2) & (usable | (top == 0)))
