"""Muon's matrix products. The library calls ``orthogonalize`` between two kernels, on matrices in its workspace."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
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


def _symmetric_product(x: Tensor, out: Tensor, beta: float, alpha: float) -> None:
    """out = beta out + alpha x xᵀ, for a symmetric ``out``.

    Each strip of rows is computed only as far as the diagonal, and then mirrored. That saves a third of the work.
    """
    for start, stop in itertools.pairwise(len(x) * strip // _STRIPS for strip in range(_STRIPS + 1)):
        out[start:stop, :stop].addmm_(x[start:stop], x[:stop].T, beta=beta, alpha=alpha)
        out[:start, start:stop] = out[start:stop, :start].T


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
        tall = batch.shape[1] > batch.shape[2]
        wide = batch.mT if tall else batch  # so that the square products are the small ones
        wide /= torch.linalg.vector_norm(batch, dim=(1, 2), keepdim=True).clamp(min=self.eps)
        alone = batch.is_cpu and wide.shape[1] >= _LARGE_ON_A_CPU
        return (x.mT if tall else x for x in (map(self._on_one, wide) if alone else self._on_all(wide)))

    def _on_all(self, x: Tensor) -> Tensor:
        for _ in range(self.steps):
            gram = x @ x.mT
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=self.b, alpha=self.c), x, beta=self.a)
        return x

    def _on_one(self, x: Tensor) -> Tensor:
        """The same steps, with less arithmetic, and in memory that is allocated once."""
        gram, factor = x.new_empty(2, len(x), len(x))
        spare = torch.empty_like(x)
        for _ in range(self.steps):
            _symmetric_product(x, gram, beta=0, alpha=1)
            _symmetric_product(gram, factor.copy_(gram), beta=self.b, alpha=self.c)
            x, spare = torch.addmm(x, factor, x, beta=self.a, out=spare), x
        return x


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
