"""Tells systemd how the process is doing. Outside a `Type=notify` unit, this does nothing."""

import asyncio
import contextlib
import os
import socket


def notify(*lines: str) -> None:
    """Send lines such as `READY=1`. Never blocks, and never fails."""
    address = os.environ.get("NOTIFY_SOCKET")
    if not address:
        return
    if address.startswith("@"):
        address = f"\0{address[1:]}"
    message = "\n".join(line.replace("\n", " ") for line in lines).encode(errors="replace")
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        sender.sendto(message, socket.MSG_DONTWAIT, address)


async def feed_watchdog() -> None:
    """Show that the event loop turns, until cancelled. Returns at once if nobody is watching."""
    microseconds, us = os.environ.get("WATCHDOG_USEC", ""), str(os.getpid())
    watched = microseconds.isdecimal() and int(microseconds) > 0
    while watched and os.environ.get("WATCHDOG_PID", us) == us:
        notify("WATCHDOG=1")
        await asyncio.sleep(int(microseconds) / 1e6 / 3)
