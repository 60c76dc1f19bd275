"""Errors that end a command with a message and no traceback."""


class CommandError(Exception):
    exit_status = 1


class UsageError(CommandError):
    """Wrong usage or config."""

    exit_status = 2
