"""Loading and exporting optimizer state. docs/checkpoints.md describes the format and the conversions."""

from leanstep.checkpoint.exporting import export
from leanstep.checkpoint.loading import load
from leanstep.checkpoint.own import FORMAT_VERSION, stamp

__all__ = ["FORMAT_VERSION", "export", "load", "stamp"]
