"""``load_state_dict``: check everything, convert a parameter at a time, and only then change the optimizer."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from leanstep import _state
from leanstep._shards import local
from leanstep._step.monitor import label_of
from leanstep.checkpoint import bitsandbytes
from leanstep.checkpoint.groups import LiveTensors, merge
from leanstep.checkpoint.own import Own, is_stamped
from leanstep.checkpoint.peers import Peers
from leanstep.checkpoint.source import Entries, Source
from leanstep.errors import CheckpointError

if TYPE_CHECKING:
    from leanstep.optim.base import Optimizer


class _Item(NamedTuple):
    """A parameter, and what the checkpoint has for it."""

    param: Tensor
    position: int
    label: str
    group: int
    saved: Entries


def labelled(optimizer: Optimizer) -> Iterator[tuple[int, int, Tensor, str]]:
    """Each parameter's group, position, tensor and label."""
    position = 0
    for number, group in enumerate(optimizer.param_groups):
        names = group.get("param_names", ())
        for index, param in enumerate(group["params"]):
            yield number, position, param, label_of(position, str(names[index]) if index < len(names) else None)
            position += 1


@contextlib.contextmanager
def _blaming(culprit: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, OverflowError) as error:
        message = str(error).removeprefix(culprit).removeprefix(":").strip()
        raise CheckpointError(f"{culprit}: {message}. The optimizer is unchanged") from None


def _outline(state_dict: object) -> tuple[Sequence[Entries], Mapping[Any, Any]]:
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"it is {type(state_dict).__name__} instead of a dict")
    groups, states = state_dict.get("param_groups"), state_dict.get("state")
    if not isinstance(groups, list | tuple) or not isinstance(states, Mapping):
        raise ValueError('it needs a list "param_groups" and a dict "state", as an optimizer\'s state_dict() returns')
    for number, group in enumerate(groups):
        ids = group.get("params") if isinstance(group, Mapping) else None
        if not isinstance(ids, list | tuple) or not all(isinstance(each, int | str) for each in ids):
            raise ValueError(f'group {number} needs a list "params" of integers or names')
    return groups, states


def _check_names(live: Entries, saved: Entries, number: int) -> None:
    """State goes by position, so the same names in another order mean that it would reach the wrong parameters."""
    ours, theirs = live.get("param_names", ()), saved.get("param_names")
    by_position = all(isinstance(each, int) for each in saved["params"])
    if by_position and isinstance(theirs, list | tuple) and sorted(map(str, theirs)) == sorted(ours):
        for name, other in zip(ours, theirs, strict=True):
            if name != other:
                raise ValueError(f"group {number} has '{other}' in the place of '{name}'. Pass them in the saved order")


def _pair_up(optimizer: Optimizer, groups: Sequence[Entries], states: Mapping[Any, Any]) -> list[_Item]:
    """The parameters that have saved state."""
    if len(groups) != len(optimizer.param_groups):
        raise ValueError(f"it has {len(groups)} parameter groups, and the optimizer has {len(optimizer.param_groups)}")
    params = list(labelled(optimizer))
    for number, (live, saved) in enumerate(zip(optimizer.param_groups, groups, strict=True)):
        count, labels = len(saved["params"]), [label for group, _, _, label in params if group == number]
        if count != len(labels):
            first = f" (the first without state is {labels[count]})" if count < len(labels) else ""
            raise ValueError(f"its group {number} has {count} parameters, and the optimizer's has {len(labels)}{first}")
        _check_names(live, saved, number)
    ids = [each for group in groups for each in group["params"]]
    if len(set(ids)) != len(ids):
        raise ValueError("its groups list a parameter twice")
    if stray := states.keys() - set(ids):
        raise ValueError(f"it has state for {min(map(repr, stray))}, which none of its groups lists")
    items = []
    for each, (number, position, param, label) in zip(ids, params, strict=True):
        state = states.get(each)
        if state is not None and not isinstance(state, Mapping):
            raise TypeError(f"the state of {label} is {type(state).__name__} instead of a dict")
        if state:
            items.append(_Item(param, position, label, number, state))
    return items


def _source_of(rule: str, groups: Sequence[Entries], items: Sequence[_Item]) -> Source:
    if any(map(is_stamped, groups)):
        return Own(rule)
    if bitsandbytes.wrote(groups, (item.saved for item in items)):
        return bitsandbytes.Bitsandbytes(rule)
    return Peers(rule)


class _Plan:
    """A checked state dict. Making one changes nothing."""

    def __init__(self, optimizer: Optimizer, state_dict: object) -> None:
        from leanstep.optim.settings import check_shared  # leanstep.optim imports this package

        self._optimizer = optimizer
        with _blaming("the state dict"):
            self._saved_groups, states = _outline(state_dict)
            self._items = _pair_up(optimizer, self._saved_groups, states)
        self.source = _source_of(optimizer._rule, self._saved_groups, self._items)
        self.tensors = LiveTensors()
        self.groups: list[dict[str, Any]] = []
        self._plain_groups: list[Entries] = []  # with the new values in place of live tensors
        for number, (live, saved) in enumerate(zip(optimizer.param_groups, self._saved_groups, strict=True)):
            first = next((f", from {label}" for group, _, _, label in labelled(optimizer) if group == number), "")
            with _blaming(f"group {number}{first}"):
                merged = merge(live, self.source.options(saved))
                optimizer._check_group(merged)
                check_shared([*self._plain_groups[:1], merged])
                self.groups.append(self.tensors.adopt(live, merged))
                self._plain_groups.append(merged)
        for item in self._items:
            with _blaming(item.label):
                self._check(item)

    def _translate(self, item: _Item) -> tuple[Entries, list[_state.Spec]]:
        """A peer's state is decoded anew on each call, so that only one parameter's is ever held as fp32."""
        state = self.source.state(item.saved, self._saved_groups[item.group], self._plain_groups[item.group])
        # torch's Adagrad gives state even to frozen parameters, which may have any dtype.
        if not state or (not item.param.requires_grad and _state.whole_number(state.get("step"), "step") == 0):
            return {}, []
        specs = self._optimizer._specs(self.groups[item.group], item.param, item.label)
        return _state.own_rows(state, specs, item.param), specs

    def _check(self, item: _Item) -> None:
        state, specs = self._translate(item)
        if state:
            _state.check(state, specs, local(item.param).shape, complete=True)
        if "residual" in state and all(spec.name != "residual" for spec in specs):
            self.source.warnings.add(
                "the weights' extra bits are dropped. To keep them, use 16-bit weights and set master_bits"
            )

    def _convert(self, item: _Item) -> _state.State:
        with _blaming(item.label):
            state, specs = self._translate(item)
            return _state.convert(state, specs, item.param, item.position) if state else {}

    def states(self) -> dict[Tensor, _state.State]:
        return {item.param: state for item in self._items if (state := self._convert(item))}


def load(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    if isinstance(state_dict, Mapping):
        state_dict = dict(state_dict)  # hooks may edit it, as in torch
    for pre_hook in optimizer._optimizer_load_state_dict_pre_hooks.values():
        if (replacement := pre_hook(optimizer, state_dict)) is not None:
            state_dict = replacement

    with torch.no_grad():
        plan = _Plan(optimizer, state_dict)
        for message in sorted(plan.source.warnings):  # now, in case warnings are errors
            warnings.warn(f"load_state_dict: {message}", stacklevel=3)
        states = plan.states()
    steps = max((int(state["step"]) for state in states.values()), default=0)

    plan.tensors.write()
    for live, group in zip(optimizer.param_groups, plan.groups, strict=True):
        live.update(group)
    optimizer.state.clear()
    optimizer.state.update(states)
    optimizer._settled.clear()
    optimizer._owner.monitor.restart()
    optimizer._owner.monitor.steps = steps

    for post_hook in optimizer._optimizer_load_state_dict_post_hooks.values():
        post_hook(optimizer)
