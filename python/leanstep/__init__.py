"""Memory-efficient PyTorch optimizers with a fast fused step."""

import importlib
from types import ModuleType

from leanstep import _native
from leanstep._step.monitor import Health
from leanstep.audit import Audit, AuditReport
from leanstep.backward import BackwardHandle, step_in_backward
from leanstep.errors import AuditWarning, CheckpointError, NonFiniteError, NonFiniteWarning
from leanstep.optim import LAMB, LARS, SGD, Adafactor, Adagrad, Adam, AdamW, AdEMAMix, Lion, Optimizer, RMSprop
from leanstep.quantization import dequantize, quantize

__version__ = _native.version()

__all__ = [
    "LAMB",
    "LARS",
    "SGD",
    "AdEMAMix",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Audit",
    "AuditReport",
    "AuditWarning",
    "BackwardHandle",
    "CheckpointError",
    "Health",
    "Lion",
    "NonFiniteError",
    "NonFiniteWarning",
    "Optimizer",
    "RMSprop",
    "dequantize",
    "quantize",
    "step_in_backward",
]


def __getattr__(name: str) -> ModuleType:
    if name == "hf":  # imported on first use, because it needs transformers
        return importlib.import_module("leanstep.hf")
    raise AttributeError(f"module 'leanstep' has no attribute {name!r}")
