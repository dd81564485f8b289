"""Parameter groups: checking them, and turning them into a rule's options and a parameter's state layout."""

from __future__ import annotations

import numbers
from typing import Any, ClassVar

import torch
from torch import Tensor

from leanstep import _native, _shards, _state, checkpoint
from leanstep._devices import require_kernels
from leanstep._step.monitor import label_of
from leanstep.optim import settings
from leanstep.optim.settings import Group, Number

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class CheckedGroups(torch.optim.Optimizer):
    """The part of ``leanstep.Optimizer`` that holds no state."""

    _rule: ClassVar[str]  # the C++ library's name for it
    _option_names: ClassVar[tuple[str, ...]]
    _beta_count: ClassVar[int] = 0

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if hasattr(cls, "_rule"):
            cls._option_names = tuple(_native.option_names(cls._rule))

    def _derived_options(self, group: Group) -> dict[str, Number]:
        """The rule's options that are not simply the group's entry of the same name."""
        return settings.named_betas(group, self._beta_count) if self._beta_count else {}

    def _complete_group(self, group: Group) -> None:
        """Checks or fills in a new group, after the defaults."""

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        try:
            if group.pop("process_group") is not self.defaults["process_group"]:
                raise ValueError("process_group applies to the whole optimizer: pass it to the constructor")
            self._complete_group(group)
            self._check_group(group)
            settings.check_shared([self.param_groups[0], group])
            self._check_parameters(group)
        except Exception:
            self.param_groups.pop()
            raise
        group.update(checkpoint.stamp(self._rule))

    def _option_values(self, group: Group) -> list[Number]:
        derived = self._derived_options(group)
        return [derived[name] if name in derived else group[name] for name in self._option_names]

    def _host_values(self, group: Group) -> list[Number]:
        """The options for the library's checks and layouts, which need not read a tensor that is on a GPU."""
        values = self._option_values(group)
        for name, value in zip(self._option_names, values, strict=True):
            if not isinstance(value, numbers.Real | Tensor):
                raise TypeError(f"{name} is {value!r}, but must be a number")
            if isinstance(value, Tensor) and value.numel() != 1:
                raise ValueError(f"{name} is a tensor of the shape {tuple(value.shape)}, but must have one element")
        return [value.double() if isinstance(value, Tensor) else float(value) for value in values]

    def _check_group(self, group: Group) -> None:
        settings.check_settings(group)
        _native.validate(self._rule, self._host_values(group), settings.storage_of(group))

    def _check_parameters(self, group: Group) -> None:
        first = sum(len(earlier["params"]) for earlier in self.param_groups[:-1])
        seen = set()
        for index, param in enumerate(group["params"]):
            label = label_of(first + index, name_in(group, index))
            if id(param) in seen:
                raise ValueError(f"{label} is listed twice. List a tied weight once")
            seen.add(id(param))
            if param.requires_grad and not param.is_meta:  # a frozen weight may be anything, a meta one is yet to come
                _check_parameter(param, label)

    def _specs(self, group: Group, param: Tensor, label: str) -> list[_state.Spec]:
        """The state tensors that ``param`` needs under the options of ``group``."""
        _check_parameter(param, label)
        shard = _shards.shard_of(param, label)
        values, storage = self._host_values(group), settings.storage_of(group)
        return [
            _state.Spec(name, getattr(torch, dtype), tuple(shape), tuple(strides), fill, by_row)
            for name, dtype, shape, strides, fill, by_row in _native.describe_state(
                self._rule, values, storage, _shards.local(param), shard and shard[:2]
            )
        ]


def name_in(group: Group, index: int) -> str | None:
    names = group.get("param_names", ())
    return str(names[index]) if index < len(names) else None


def narrowed(group: Group, index: int) -> Group:
    """A copy of the group with just one of its parameters."""
    return {**group, "params": [group["params"][index]], "param_names": group.get("param_names", ())[index : index + 1]}


def _check_parameter(param: Tensor, label: str) -> None:
    if param.dtype not in _DTYPES:
        raise TypeError(f"{label} is {param.dtype}. Cast it to float32, bfloat16 or float16, or give it to torch.optim")
    if param.layout is not torch.strided:
        raise TypeError(f"{label} is sparse. Make it dense, or give it to torch.optim")
    if param.ndim > 8:
        raise ValueError(f"{label} has {param.ndim} dimensions, and leanstep takes up to 8. Merge some with reshape()")
    require_kernels(param.device, label)
    _shards.shard_of(param, label)
