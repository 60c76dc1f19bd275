"""Runs a command in a thread, so that a daemon on the test's own loop can answer it."""

import asyncio

from gpulb.cli.main import main


def command(*words, lb=None):
    """A task, whose result is the exit status."""
    admin = ["--admin", lb.admin_url] if lb else []
    return asyncio.create_task(asyncio.to_thread(main, [*map(str, words), *admin]))
