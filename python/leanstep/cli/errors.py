"""Failures that the command line reports in one paragraph, with no traceback."""


class CommandError(Exception):
    """The command cannot start: a flag, a file or the installation is at fault."""

    exit_status = 2


class RunFailedError(CommandError):
    """The work started and had to stop."""

    exit_status = 1
