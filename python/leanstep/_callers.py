"""Finds the object that is calling an optimizer, where torch passes on nothing of it."""

import inspect
import sys
from typing import Any


def find_caller(module: str, cls: str, method: str) -> Any:
    """The innermost instance of ``module.cls`` whose ``method`` is running, or None. Imports nothing."""
    wanted = getattr(sys.modules.get(module), cls, None)
    frame = inspect.currentframe() if wanted else None
    while wanted and frame:
        # The name comes first, because reading a frame's locals keeps them alive for as long as the frame.
        if frame.f_code.co_name == method and isinstance(found := frame.f_locals.get("self"), wanted):
            return found
        frame = frame.f_back
    return None
