"""Parameters and gradients to time a step on."""

from collections.abc import Sequence

import torch
from torch import Tensor

from support.shapes import ROBERTA_BASE

Shapes = Sequence[tuple[int, ...]]

TWO_LAYERS = ROBERTA_BASE[1:37]  # without the word embeddings: 15 million parameters
LORA = ((8, 768), (768, 8)) * 200


class Workload:
    """Weights with gradients that `refresh` draws anew.

    A gradient that never changed would leave every moment proportional to it, which is unlike training.
    """

    def __init__(self, shapes: Shapes, dtype: torch.dtype, device: torch.device) -> None:
        generator = torch.Generator().manual_seed(0)
        self._noise = torch.randn(1 << 20, generator=generator).to(device, dtype)
        self._offset = 0
        self.params = [torch.nn.Parameter(torch.empty(shape, dtype=dtype, device=device)) for shape in shapes]
        for param in self.params:
            self._fill(param.detach(), 0.02)
            param.grad = torch.empty_like(param)
        self.refresh()

    def _fill(self, tensor: Tensor, scale: float) -> None:
        for piece in tensor.view(-1).split(1 << 19):
            self._offset = (self._offset + 100_003) % (1 << 19)
            torch.mul(self._noise[self._offset : self._offset + len(piece)], scale, out=piece)

    def refresh(self) -> None:
        for param in self.params:
            assert param.grad is not None
            self._fill(param.grad, 1e-3)

    def warm_up(self, optimizer: torch.optim.Optimizer, steps: int = 8) -> torch.optim.Optimizer:
        for _ in range(steps):
            self.refresh()
            optimizer.step()
        return optimizer
