"""Parameters and gradients to time a step on."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from support.shapes import ROBERTA_BASE

Shapes = Sequence[tuple[int, ...]]

TWO_LAYERS = ROBERTA_BASE[1:37]  # without the word embeddings: 15 million parameters
LORA = ((8, 768), (768, 8)) * 200


class Workload:
    """Weights, in one buffer, with gradients that `refresh` draws anew.

    A gradient that never changed would leave every moment proportional to it, which is unlike training.
    With `stretched`, one gradient in each block is so large that the second moment needs a grid of two segments.
    """

    def __init__(self, shapes: Shapes, dtype: torch.dtype, device: torch.device, *, stretched: bool = False) -> None:
        generator = torch.Generator().manual_seed(0)
        self._noise = torch.randn(1 << 20, generator=generator).to(device, dtype)
        self._offset = 0
        self._stretched = stretched
        sizes = [math.prod(shape) for shape in shapes]
        self.weights, self.grads = (torch.empty(sum(sizes), dtype=dtype, device=device) for _ in range(2))
        self.params = []
        for shape, weight, grad in zip(shapes, self.weights.split(sizes), self.grads.split(sizes), strict=True):
            self.params.append(torch.nn.Parameter(weight.view(shape)))
            self.params[-1].grad = grad.view(shape)
        self._fill(self.weights, 0.02)
        self.refresh()

    def _fill(self, tensor: Tensor, scale: float) -> None:
        for piece in tensor.split(1 << 19):
            self._offset = (self._offset + 100_003) % (1 << 19)
            torch.mul(self._noise[self._offset : self._offset + len(piece)], scale, out=piece)

    def refresh(self) -> None:
        self._fill(self.grads, 1e-3)
        if self._stretched:
            self.grads[::256] *= 1e3

    def warm_up(self, optimizer: torch.optim.Optimizer, steps: int = 8) -> torch.optim.Optimizer:
        for _ in range(steps):
            self.refresh()
            optimizer.step()
        return optimizer
