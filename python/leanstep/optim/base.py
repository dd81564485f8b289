"""What all the optimizers share: lazy state, and the call to the op."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, overload

import torch
from torch import Tensor

from leanstep import _shards, _state, checkpoint
from leanstep._callers import TrueExceptForLightning, find_caller
from leanstep._devices import is_capturing
from leanstep._step.monitor import Health, label_of
from leanstep._step.op import pack_options
from leanstep._step.owner import Owner, backward_owners
from leanstep.optim import settings
from leanstep.optim.groups import CheckedGroups, name_in, narrowed
from leanstep.optim.settings import Group, Number

if TYPE_CHECKING:
    from torch.optim.optimizer import ParamsT


class _Settled(NamedTuple):
    """Records that a parameter's state has the layout that its group asks for."""

    state: _state.State
    layout: tuple[int, ...]
    dtype: torch.dtype
    position: int
    names: tuple[str, ...]
    read: Callable[[_state.State], Any]  # the entries with those names, and then the key
    distributed: bool


class Optimizer(CheckedGroups):
    """The base of leanstep's optimizers. docs/api.md lists the keywords that all of them take."""

    _step_supports_amp_scaling = TrueExceptForLightning()  # GradScaler hands over its scale and its overflow flag

    def __init__(self, params: ParamsT, defaults: Mapping[str, Any], common: Mapping[str, Any]) -> None:
        if unknown := common.keys() - settings.DEFAULTS.keys():
            raise TypeError(f"{type(self).__name__} got an unexpected keyword argument {min(unknown)!r}")
        if zero := find_caller("torch.distributed.optim", "ZeroRedundancyOptimizer", "_init_local_optimizer"):
            # It keeps process_group to itself, and without one each rank would clip and skip on its own.
            common = {**common, "process_group": common.get("process_group") or zero.process_group}
            # Its loader also leaves an unused copy of the state, cast to the weights' dtype, in the wrapper.
            zero.register_load_state_dict_post_hook(lambda wrapper: wrapper.state.clear())
        super().__init__(params, {**settings.DEFAULTS, **defaults, **common})
        self._start_runtime()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_owner" not in self.__dict__:
            self._start_runtime()

    def _start_runtime(self) -> None:
        self._owner = Owner(self.defaults["process_group"], self._after_step)
        self._handle = self._owner.handle
        self._settled: dict[int, _Settled] = {}

    # What a subclass may define.

    def _variant(self, group: Group) -> tuple[int, ...]:
        """Something that changes whenever the options call for other state tensors."""
        return ()

    def _regroup(self, positions: list[int], groups: list[int], values: list[Number], storage: list[int]) -> None:
        """May edit the op's arguments, to give some parameters a group of their own. Traced by torch.compile."""

    def _after_step(self) -> None:
        """Runs as plain Python, also under torch.compile."""

    # State.

    def _settle(self, group: Group, layout: tuple[int, ...], first: int) -> None:
        """Creates or converts the state of the group's parameters that have a gradient."""
        self._check_group(group)
        total = sum(len(each["params"]) for each in self.param_groups)
        for index, param in enumerate(group["params"]):
            if param.grad is None or self._if_settled(param, layout, first + index):
                continue
            position, name = first + index, name_in(group, index)
            label = label_of(position, name)
            if is_capturing(param.device):
                raise ValueError(f"{label} has no state for these options yet. Run one step before capturing a graph")
            specs = self._specs(group, param, label)
            old, before = self.state.get(param), self._settled.get(id(param))
            if not old:
                self.state[param] = _state.allocate(specs, param, position)
            elif not _state.is_ready(old, specs, param):
                try:
                    options_changed = before is not None and before.state is old
                    self.state[param] = _state.conform(old, specs, param, position, complete=not options_changed)
                except (TypeError, ValueError) as error:
                    raise ValueError(f"{label}: {error}. Load its state again, or clear it") from None

            self._owner.watch(position, name, param.device, _shards.shard_of(param, label), total)
            if old and (before is None or before.state is not old):  # reports go on counting from a loaded step
                self._owner.monitor.steps = max(self._owner.monitor.steps, int(self.state[param]["step"]))
            names = tuple(spec.name for spec in specs)
            read = operator.itemgetter(*names, "key")
            self._settled[id(param)] = _Settled(
                self.state[param], layout, param.dtype, position, names, read, _shards.is_dtensor(param)
            )

    def _if_settled(self, param: Tensor, layout: tuple[int, ...], position: int) -> _Settled | None:
        settled = self._settled.get(id(param))
        if settled is None:
            return None
        state, its_layout, dtype, its_position, _, _, _ = settled
        fits = its_layout == layout and dtype is param.dtype and its_position == position
        return settled if fits and state and state is self.state.get(param) else None

    def _init_group(
        self,
        group: Group,
        layout: tuple[int, ...],
        first: int,
        params: list[Tensor],
        grads: list[Tensor],
        state: list[Tensor],
        state_sizes: list[int],
        keys: list[int],
        positions: list[int],
        *,
        compiling: bool = False,  # on torch 2.11, is_compiling() is true only in code that is traced
    ) -> None:
        """Fills the lists for the op. torch.compile runs a method of this name instead of tracing it."""
        self._opt_called = True  # for schedulers; torch.compile would drop the assignment from traced code
        for position, param in enumerate(group["params"], first):
            grad = param.grad
            if grad is None:
                if backward_owners.get(id(param), self._owner) is not self._owner:
                    raise ValueError(
                        f"{label_of(position, name_in(group, position - first))} has no gradient, because another "
                        "optimizer steps it in backward. Call remove() on that one's handle"
                    )
                continue
            if grad.layout is not torch.strided:
                label = label_of(position, name_in(group, position - first))
                raise TypeError(f"{label} has a sparse gradient. Use sparse=False, or torch.optim.SparseAdam for it")
            settled = self._if_settled(param, layout, position)
            if settled is None:
                self._settle(group, layout, first)
                settled = self._settled[id(param)]
            own, _, _, _, names, read, distributed = settled
            try:
                *tensors, key = read(own)
            except KeyError as error:
                raise ValueError(
                    f"{self._owner.labels[position]}: the state lacks {error}. Load it again, or clear it"
                ) from None
            if distributed:
                local_grad = _shards.local_grad(param, self._owner.labels[position])
                if not compiling:  # a graph would keep this step's local gradient for ever
                    param, grad, tensors = _shards.local(param), local_grad, [_shards.local(t) for t in tensors]
            params.append(param)
            grads.append(grad)
            state += tensors
            state_sizes.append(len(names))
            keys.append(key)
            positions.append(position)

    def _check_edited_state(self) -> None:
        for settled in self._settled.values():
            try:
                if settled.state:
                    _state.check_entries(settled.state, settled.names)
            except (TypeError, ValueError) as error:
                label = self._owner.labels[settled.position]
                raise ValueError(f"{label}: {error}. Load its state again, or clear it") from None

    def _call_op(self, only: int | None = None) -> None:
        """Steps every parameter, or ``only`` the one at that position. All of this is traced by torch.compile."""
        settings.check_shared(self.param_groups)
        lists: tuple[list[Any], ...] = ([], [], [], [], [], [])
        groups: list[int] = []
        storage: list[int] = []
        values: list[Number] = []
        first = 0
        for index, group in enumerate(self.param_groups):
            values += self._option_values(group)
            layout = (*settings.storage_of(group), *self._variant(group))
            if torch.compiler.is_compiling():  # _init_group is traced after all, unless these are constants
                layout = tuple(operator.index(entry) for entry in layout)
            storage += layout[:3]
            own: tuple[list[Any], ...] = ([], [], [], [], [], [])
            if only is None:
                self._init_group(group, layout, first, *own, compiling=torch.compiler.is_compiling())
            elif 0 <= only - first < len(group["params"]):
                self._init_group(narrowed(group, only - first), layout, only, *own)
            for joined, part in zip(lists, own, strict=True):
                joined.extend(part)
            groups += [index] * len(own[0])
            first += len(group["params"])

        params, grads, state, state_sizes, keys, positions = lists
        if torch.compiler.is_compiling():
            params, grads, state = ([_shards.local(tensor) for tensor in each] for each in (params, grads, state))
        self._regroup(positions, groups, values, storage)
        shared = self.param_groups[0]
        found_inf = getattr(self, "found_inf", None)
        if isinstance(found_inf, int):  # what GradScaler passes when there are no gradients
            found_inf = torch.tensor(float(found_inf))
        torch.ops.leanstep.step(
            self._rule,
            params,
            grads,
            state,
            state_sizes,
            groups,
            keys,
            positions,
            *pack_options(values, len(storage) // 3),
            storage,
            getattr(self, "grad_scale", None),
            found_inf,
            shared["max_grad_norm"],
            shared["nonfinite"],
            shared["nonfinite_patience"],
            shared["seed"],
            self._handle,
        )

    # The public interface.

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], float]) -> float: ...
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Updates every parameter that has a gradient. If it rejects an argument, nothing has changed."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        try:
            if self._owner.backward is None or self._owner.backward._before_plain_step():
                with torch.no_grad():
                    self._call_op()
        except Exception as error:
            # GradScaler removes these only after a step that returns. Left behind, they would spoil every later one.
            if "found_inf" in self.__dict__:
                del self.__dict__["found_inf"]
                self.__dict__.pop("grad_scale", None)
            if isinstance(error, RuntimeError):  # the dispatcher's, which names no parameter
                self._check_edited_state()
            raise
        return loss

    # A scheduler would otherwise wrap step() to set _opt_called, in a way that torch.compile cannot trace.
    step._wrapped_by_lr_sched = True  # type: ignore[attr-defined]

    def state_bytes(self) -> int:
        """The memory that the state holds on this rank. State is created by a parameter's first step."""
        tensors = (value for state in self.state.values() for value in state.values() if isinstance(value, Tensor))
        return sum(_shards.local(tensor).nbytes for tensor in tensors)

    def health(self) -> dict[str | int, Health]:
        """The parameters for which something was skipped, by name or else position. Waits for a GPU."""
        return self._owner.monitor.health()

    def moments(self, param: Tensor) -> dict[str, Tensor]:
        """Copies of a parameter's moments, decoded to float32. For a DTensor they are this rank's part."""
        state = self.state.get(param, {})
        return {name: _state.decode(state, name, _shards.local(param)).clone() for name in _state.moments_in(state)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads leanstep's, torch's, transformers' or bitsandbytes' state, or raises CheckpointError."""
        checkpoint.load(self, state_dict)

    def export_state_dict(self, layout: str = "torch") -> dict[str, Any]:
        """A copy of the state in fp32, for ``load_state_dict`` of the optimizer that this class follows."""
        return checkpoint.export(self, layout)
