"""AdEMAMix."""

from __future__ import annotations

from typing import TYPE_CHECKING

from leanstep.optim.base import Optimizer
from leanstep.optim.settings import Common, Group, Number, needs_wide_momentum

if TYPE_CHECKING:
    from torch.optim.optimizer import ParamsT
    from typing_extensions import Unpack


class AdEMAMix(Optimizer):
    """AdEMAMix (Pagliardini et al., 2024): AdamW with a second, slow, average of the gradients.

    ::

        s = β₃ s + (1 − β₃) g        w −= lr · ((m̂ + alpha · s) / (√v̂ + eps) + weight_decay · w)

    Args:
        t_alpha: the number of steps over which alpha rises from 0.
        t_beta3: the number of steps over which the slow average's half-life rises from that of β₁.

    Example:
        >>> opt = leanstep.AdEMAMix(model.parameters(), lr=1e-4, t_alpha=10_000, t_beta3=10_000)
    """

    _rule = "ademamix"
    _beta_count = 3

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        betas: tuple[Number, Number, Number] = (0.9, 0.999, 0.9999),
        alpha: float = 5.0,
        t_alpha: int | None = None,
        t_beta3: int | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        **common: Unpack[Common],
    ) -> None:
        slow = {"alpha": alpha, "t_alpha": t_alpha, "t_beta3": t_beta3}
        super().__init__(params, {"lr": lr, "betas": betas, **slow, "eps": eps, "weight_decay": weight_decay}, common)

    def _derived_options(self, group: Group) -> dict[str, Number]:
        return {**super()._derived_options(group), "t_alpha": group["t_alpha"] or 0, "t_beta3": group["t_beta3"] or 0}

    def _variant(self, group: Group) -> tuple[int, ...]:
        return (needs_wide_momentum(group["betas"]),)
