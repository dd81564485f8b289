"""Lion."""

from __future__ import annotations

from typing import TYPE_CHECKING

from leanstep.optim.base import Optimizer
from leanstep.optim.settings import Common, Number

if TYPE_CHECKING:
    from torch.optim.optimizer import ParamsT
    from typing_extensions import Unpack


class Lion(Optimizer):
    """Lion (Chen et al., 2023). It wants an lr 3 to 10 times smaller than AdamW's, and a decay as much larger.

    ::

        w −= lr · (sign(β₁ m + (1 − β₁) g) + weight_decay · w)        m = β₂ m + (1 − β₂) g

    Example:
        >>> opt = leanstep.Lion(model.parameters(), lr=1e-5, weight_decay=0.1)
    """

    _rule = "lion"
    _beta_count = 2

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-4,
        betas: tuple[Number, Number] = (0.9, 0.99),
        weight_decay: float = 0.0,
        **common: Unpack[Common],
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay}, common)
