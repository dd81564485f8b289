"""What a step needs to know of its optimizer but cannot take as an op's argument."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from leanstep._shards import Shard
from leanstep._step.monitor import Monitor

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_handles = itertools.count(1)
_owners: weakref.WeakValueDictionary[int, Owner] = weakref.WeakValueDictionary()


class Owner:
    """The op finds it by its handle. The op always runs as plain Python, also under torch.compile."""

    def __init__(self, process_group: ProcessGroup | None, after_step: Callable[[], None]) -> None:
        self.handle = next(_handles)
        self.process_group = process_group
        self.monitor = Monitor()
        self.labels: dict[int, str] = {}  # by position
        self.shards: dict[int, Shard] = {}
        self._after_step = weakref.WeakMethod(after_step)  # an optimizer's memory must not wait for the collector
        _owners[self.handle] = self

    @staticmethod
    def find(handle: int) -> Owner:
        if handle not in _owners:
            raise ValueError(f"owner={handle} is not the handle of a living optimizer. Pass 0 for none")
        return _owners[handle]

    def after_step(self) -> None:
        if (method := self._after_step()) is not None:
            method()
