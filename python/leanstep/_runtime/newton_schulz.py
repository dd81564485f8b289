"""Muon's matrix products. The library calls ``orthogonalize`` between two kernels, on matrices in its workspace."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from leanstep._cuts import put, take
from leanstep._runtime import transit
from leanstep._shards import Shard
from leanstep._torch import multiplies_natively

# From this many rows and columns on, a CPU gains nothing from a batch, and gains from leaving out arithmetic.
_LARGE_ON_A_CPU = 512
_STRIPS = 3

# A function of two sets of rows of one matrix, whose result is symmetric when both are all of its rows.
Product = Callable[[Tensor, Tensor], Tensor]
Symmetric = Callable[[Tensor, Product], Tensor]


def _at_once(x: Tensor, product: Product) -> Tensor:
    return product(x, x)


def _in_strips(x: Tensor, product: Product) -> Tensor:
    """Computes each strip of rows only as far as the diagonal, and mirrors it. That saves a third of the work."""
    result = x.new_empty(len(x), len(x))
    for start, stop in itertools.pairwise(len(x) * strip // _STRIPS for strip in range(_STRIPS + 1)):
        result[start:stop, :stop] = part = product(x[start:stop], x[:stop])
        result[:start, start:stop] = part[:, :start].mT
    return result


class Iteration(NamedTuple):
    """Muon's options of these names. python/bindings/step.cpp lists them."""

    a: float
    b: float
    c: float
    eps: float
    steps: int
    bits: int

    def dtype(self, device: torch.device) -> torch.dtype:
        narrow = self.bits == 16 if self.bits else multiplies_natively(device, torch.bfloat16)
        return torch.bfloat16 if narrow else torch.float32

    def run(self, batch: Tensor) -> Iterable[Tensor]:
        """Brings the singular values of each matrix near 1. ``batch`` is overwritten."""
        batch /= torch.linalg.vector_norm(batch, dim=(1, 2), keepdim=True).clamp(min=self.eps)
        if batch.is_cpu and min(batch.shape[1:]) >= _LARGE_ON_A_CPU:
            return (self._iterate(matrix, torch.addmm, _in_strips) for matrix in batch)
        return self._iterate(batch, torch.baddbmm, _at_once)

    def _iterate(self, given: Tensor, add_product: Callable[..., Tensor], symmetric: Symmetric) -> Tensor:
        def polynomial(left: Tensor, right: Tensor) -> Tensor:
            """b G + c G², for the rows of G in ``left`` and as many columns as ``right`` has rows."""
            return add_product(left[..., : right.shape[-2]], left, right.mT, beta=self.b, alpha=self.c)

        tall = given.shape[-2] > given.shape[-1]
        x = given.mT if tall else given  # so that the square products are the small ones
        for _ in range(self.steps):
            gram = symmetric(x, lambda left, right: left @ right.mT)
            x = add_product(x, symmetric(gram, polynomial), x, beta=self.a)
        return x.mT if tall else x


# A parameter's position, and the offset, shape and strides of its matrix, with the fields of an Iteration.
Described = tuple[int, int, Sequence[int], Sequence[int], tuple[float, float, float, float, int, int]]


def orthogonalize(workspace: Tensor, shards: Mapping[int, Shard], matrices: Sequence[Described]) -> None:
    """Iterates on all matrices of one shape together. Each rank of a sharded one gathers it, and keeps its own part."""
    floats = workspace.view(torch.float32)
    batches = defaultdict(list)
    for position, offset, shape, strides, options in matrices:
        shard = shards.get(position)
        whole = tuple(shard.shape if shard else shape)
        piece = floats.as_strided(shape, strides, offset)
        batches[whole, Iteration(*options)].append((piece, shard))

    with torch.autocast(workspace.device.type, enabled=False):
        for (whole, iteration), members in batches.items():
            sharded = members[0][1]  # all of them are, over the same ranks, or none is
            allocate = torch.zeros if sharded else torch.empty
            batch = allocate((len(members), *whole), dtype=iteration.dtype(floats.device), device=floats.device)
            for matrix, (piece, shard) in zip(batch, members, strict=True):
                put(matrix, shard.cuts if shard else (), piece)
            if sharded:
                batch = transit.add_up([batch], [sharded.ranks], floats.device)
            results = iteration.run(batch.view(len(members), whole[0], math.prod(whole[1:])))
            for result, (piece, shard) in zip(results, members, strict=True):
                piece.copy_(take(result.reshape(whole), shard.cuts if shard else ()))
