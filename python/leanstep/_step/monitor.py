"""Counts what the kernels skip, and tells the user without waiting for a GPU."""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from leanstep.errors import NonFiniteError, NonFiniteWarning

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

PERIOD = 5  # steps between two looks at counters that are on a GPU or on several ranks


class Health(NamedTuple):
    """What has been skipped for one parameter, on this rank, since the optimizer was built."""

    skipped_values: int
    skipped_steps: int
    first_bad_step: int | None  # the parameter's step count at its first skipped value


class StepFacts(NamedTuple):
    """What a report may say about one step."""

    number: int
    values: int
    lr: float | Tensor
    loss_scale: Tensor | None


@dataclass
class _Snapshot:
    """Copies of the counters, on their way to the host."""

    steps: list[StepFacts]
    tallies: list[Tensor]  # the values skipped in each of the steps, then the values in each
    counters: list[Tensor]
    events: list[torch.cuda.Event]


class Monitor:
    """Each device has one int64 buffer: a tally for each of PERIOD steps, then a C++ ``Health`` for each parameter."""

    def __init__(self) -> None:
        self.steps = 0
        self._names: dict[int, str | int] = {}
        self._buffers: dict[torch.device, Tensor] = {}
        self._retired: list[Tensor] = []  # a captured graph may still write to an outgrown buffer
        self._unread: list[StepFacts] = []
        self._in_flight: deque[_Snapshot] = deque()
        self._reported: dict[int, int] = {}
        self._streak: list[StepFacts] = []

    def watch(self, position: int, name: str | None, device: torch.device, parameters: int) -> None:
        """Makes room for one of an optimizer's ``parameters``."""
        self._names[position] = position if name is None else name
        old = self._buffers.get(device)
        if old is None or len(old) < PERIOD + 3 * parameters:
            with torch.inference_mode(False):
                self._buffers[device] = torch.zeros(PERIOD + 3 * parameters, dtype=torch.int64, device=device)
            if old is not None:
                self._buffers[device][: len(old)] = old
                self._retired.append(old)

    def counters_address(self, device: torch.device) -> int:
        """Of parameter 0's counters. Each parameter has 24 bytes."""
        return self._buffer(device).data_ptr() + 8 * PERIOD

    def tally_address(self, device: torch.device) -> int:
        return self._buffer(device).data_ptr() + 8 * len(self._unread)

    def _buffer(self, device: torch.device) -> Tensor:
        if device not in self._buffers:
            raise TypeError(f"a parameter has moved to {device} since the last step. Load the optimizer's state again")
        return self._buffers[device]

    def health(self) -> dict[str | int, Health]:
        found = _read_counters(list(self._buffers.values()))
        return {self._names[position]: health for position, health in found.items()}

    def new_culprits(self) -> list[str]:
        """The parameters with skipped values that have not been reported yet. Waits for the devices."""
        found = _read_counters(list(self._buffers.values()))
        new = [
            position for position, health in found.items() if health.skipped_values > self._reported.get(position, 0)
        ]
        self._reported.update({position: found[position].skipped_values for position in new})
        return [self._label(position) for position in new]

    def _label(self, position: int) -> str:
        return label_of(position, name if isinstance(name := self._names[position], str) else None)

    def after_step(self, facts: StepFacts, groups: Sequence[ProcessGroup], lead: torch.device, patience: int) -> None:
        """Warns about new skips, and raises after ``patience`` steps in a row that were mostly skipped.

        Args:
            groups: the ranks that hold other parameters or shards. All of them raise at the same step.
            lead: a device on which those ranks communicate.
        """
        self.steps += 1
        self._unread.append(facts)
        immediate = not groups and all(device.type == "cpu" for device in self._buffers)
        if immediate and not any(buffer[:PERIOD].any() for buffer in self._buffers.values()):
            self._unread.clear()
            self._streak.clear()
            return
        taken = immediate or len(self._unread) == PERIOD
        if taken:
            self._in_flight.append(self._snapshot(groups, lead))
        # Ranks, even plain replicas, hang unless they raise together. So they read each snapshot when they take the
        # next, by which time it has long arrived, and not at a moment that depends on their own GPU.
        lockstep = torch.distributed.is_available() and torch.distributed.is_initialized()
        while self._in_flight:
            events = self._in_flight[0].events
            if events and lockstep:
                if len(self._in_flight) == 1:
                    return
                for event in events:
                    event.synchronize()
            elif not all(event.query() for event in events):
                return
            self._review(self._in_flight.popleft(), patience)

    def _snapshot(self, groups: Sequence[ProcessGroup], lead: torch.device) -> _Snapshot:
        steps, self._unread = self._unread, []
        values = torch.tensor([0] * PERIOD + [facts.values for facts in steps], dtype=torch.int64, device="cpu")
        tallies = [buffer[:PERIOD].clone() for buffer in self._buffers.values()]
        for buffer in self._buffers.values():
            buffer[:PERIOD].zero_()
        if groups:
            values = values.pin_memory().to(lead, non_blocking=True) if lead.type == "cuda" else values
            for tally in tallies:
                values[:PERIOD] += tally.to(lead)
            for group in groups:
                torch.distributed.all_reduce(values, group=group)
            tallies = []
        sources = [values, *tallies, *self._buffers.values()]
        copies = [source.to("cpu", non_blocking=True, copy=True) for source in sources]
        gpus = {source.device for source in sources if source.is_cuda}
        events = [torch.cuda.current_stream(device).record_event() for device in gpus]
        return _Snapshot(steps, copies[: 1 + len(tallies)], copies[1 + len(tallies) :], events)

    def _review(self, snapshot: _Snapshot, patience: int) -> None:
        skipped = [sum(int(tally[i]) for tally in snapshot.tallies) for i in range(len(snapshot.steps))]
        values = snapshot.tallies[0][PERIOD:].tolist()
        mostly_skipped = [2 * count > total for count, total in zip(skipped, values, strict=True)]
        given_up = None
        for facts, bad in zip(snapshot.steps, mostly_skipped, strict=True):
            if not bad:
                self._streak.clear()
                continue
            self._streak.append(facts)
            if len(self._streak) >= patience:
                given_up, self._streak = self._streak, []
        if any(skipped):
            self._warn(_read_counters(snapshot.counters), widespread=any(mostly_skipped))
        if given_up:
            raise NonFiniteError(_describe_streak(given_up))

    def _warn(self, found: dict[int, Health], *, widespread: bool) -> None:
        new = {p: health for p, health in found.items() if health.skipped_values and p not in self._reported}
        if not new:
            return
        self._reported.update({position: health.skipped_values for position, health in new.items()})
        listed = [
            f"{self._label(p)} ({h.skipped_values} values, first at step {h.first_bad_step})" for p, h in new.items()
        ]
        message = (
            f"leanstep skipped non-finite gradients or updates in {abridge(listed)}. Those weights kept their values. "
            "Each parameter is reported once; optimizer.health() has the running counts."
        )
        warnings.warn(f"{message} {_CLIPPING_HINT}" if widespread else message, NonFiniteWarning, stacklevel=1)


_CLIPPING_HINT = (
    "clip_grad_norm_, which Trainer calls by default, spreads one NaN to every gradient and so hides its source; "
    "the optimizer's own max_grad_norm does not."
)


def label_of(position: int, name: str | None) -> str:
    return f"parameter {position}" if name is None else f"parameter '{name}'"


def abridge(items: Sequence[str], most: int = 5) -> str:
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")


def _read_counters(buffers: Sequence[Tensor]) -> dict[int, Health]:
    found = {}
    for buffer in buffers:
        for position, (values, steps, first) in enumerate(buffer[PERIOD:].view(-1, 3).tolist()):
            if values or steps:
                found[position] = Health(values, steps, first or None)
    return dict(sorted(found.items()))


def _describe_streak(streak: Sequence[StepFacts]) -> str:
    first, last = streak[0], streak[-1]
    if first.loss_scale is None or last.loss_scale is None:
        scale = "No loss scale reached the optimizer (there is none, or unscale_ was called: see scaler.get_scale())."
    else:
        scale = f"The loss scale went from {float(first.loss_scale):g} to {float(last.loss_scale):g}."
    return (
        f"Training has stopped making progress: most values were NaN or infinite, and were skipped, in each of the "
        f"last {len(streak)} steps. The first bad step was {first.number}, and the lr was {float(first.lr):g}. {scale} "
        "Try a lower lr or a longer warm-up, bf16 or fp32 in place of fp16 (a loss scale that keeps falling means that "
        f"the forward pass overflows), and check the batches near that step. {_CLIPPING_HINT}"
    )
