"""RMSprop, and Adagrad, which sums where RMSprop averages."""

from __future__ import annotations

from typing import TYPE_CHECKING

from leanstep.optim.base import Optimizer
from leanstep.optim.settings import Group, Number, Settings, is_used

if TYPE_CHECKING:
    from torch.optim.optimizer import ParamsT
    from typing_extensions import Unpack


class RMSprop(Optimizer):
    """RMSprop (Tieleman and Hinton, 2012), with the arguments and maths of ``torch.optim.RMSprop``.

    ::

        v = alpha · v + (1 − alpha) g²        b = momentum · b + g / (√v + eps)        w −= lr · b

    With ``centered``, v is the gradient's variance.

    Example:
        >>> opt = leanstep.RMSprop(model.parameters(), lr=1e-3, momentum=0.9)
    """

    _rule = "rmsprop"

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        *,
        max_grad_norm: float | None = None,
        **common: Unpack[Settings],
    ) -> None:
        own = {
            "lr": lr,
            "alpha": alpha,
            "eps": eps,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "centered": centered,
        }
        hints = {"capturable": capturable, "foreach": foreach, "differentiable": differentiable}
        super().__init__(params, own, {**hints, "maximize": maximize, "max_grad_norm": max_grad_norm, **common})

    def _variant(self, group: Group) -> tuple[int, ...]:
        return is_used(group["momentum"]), group["centered"]


class Adagrad(Optimizer):
    """Adagrad (Duchi et al., 2011), with the arguments and maths of ``torch.optim.Adagrad``, for dense gradients.

    ::

        v += g²        w −= lr / (1 + (t − 1) · lr_decay) · g / (√v + eps)

    Example:
        >>> opt = leanstep.Adagrad(model.parameters(), lr=1e-2)
    """

    _rule = "adagrad"

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        max_grad_norm: float | None = None,
        **common: Unpack[Settings],
    ) -> None:
        own = {
            "lr": lr,
            "lr_decay": lr_decay,
            "weight_decay": weight_decay,
            "initial_accumulator_value": initial_accumulator_value,
            "eps": eps,
        }
        hints = {"capturable": capturable, "foreach": foreach, "differentiable": differentiable}
        super().__init__(params, own, {**hints, "maximize": maximize, "max_grad_norm": max_grad_norm, **common})
