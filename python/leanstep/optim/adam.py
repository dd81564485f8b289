"""Adam and AdamW."""

from __future__ import annotations

from typing import TYPE_CHECKING

from leanstep.optim.base import Optimizer
from leanstep.optim.settings import Common, Group, Number, needs_wide_momentum

if TYPE_CHECKING:
    from torch.optim.optimizer import ParamsT
    from typing_extensions import Unpack


class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015), with the arguments and maths of ``torch.optim.Adam``.

    ::

        m = β₁ m + (1 − β₁) g        v = β₂ v + (1 − β₂) g²        w −= lr · m̂ / (√v̂ + eps)

    ``weight_decay`` is added to the gradient unless ``decoupled_weight_decay`` is set.

    Example:
        >>> opt = leanstep.Adam(model.parameters(), lr=1e-4)
    """

    _rule = "adam"
    _beta_count = 2

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        decoupled_weight_decay: bool = False,
        **common: Unpack[Common],
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "amsgrad": amsgrad}
        super().__init__(params, {**defaults, "decoupled_weight_decay": decoupled_weight_decay}, common)

    def _variant(self, group: Group) -> tuple[int, ...]:
        return needs_wide_momentum(group["betas"]), group["amsgrad"]


class AdamW(Adam):
    """AdamW (Loshchilov and Hutter, 2019), with the arguments and maths of ``torch.optim.AdamW``.

    ::

        w −= lr · (m̂ / (√v̂ + eps) + weight_decay · w)

    Example:
        >>> opt = leanstep.AdamW(model.parameters(), lr=4e-5)
    """

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        decoupled_weight_decay: bool = True,
        **common: Unpack[Common],
    ) -> None:
        super().__init__(
            params, lr, betas, eps, weight_decay, amsgrad, decoupled_weight_decay=decoupled_weight_decay, **common
        )
