"""One parameter's state: allocating it, checking it, reading it as fp32, and converting it between layouts."""

from leanstep._state.checks import check, check_entries, check_values, plain_tensor, whole_number
from leanstep._state.conversion import conform, convert, decode, own_rows
from leanstep._state.layout import HEADER, RECORDS, Spec, State, allocate, is_ready, moment_names, moments_in

__all__ = [
    "HEADER",
    "RECORDS",
    "Spec",
    "State",
    "allocate",
    "check",
    "check_entries",
    "check_values",
    "conform",
    "convert",
    "decode",
    "is_ready",
    "moment_names",
    "moments_in",
    "own_rows",
    "plain_tensor",
    "whole_number",
]
