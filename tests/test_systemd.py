import asyncio
import os
import secrets
import socket

import pytest

from gpulb import systemd


@pytest.fixture
def manager(monkeypatch):
    name = f"gpulb-test-{secrets.token_hex(8)}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind(f"\0{name}")
        listener.setblocking(False)
        monkeypatch.setenv("NOTIFY_SOCKET", f"@{name}")
        yield listener


def test_a_status_cannot_forge_another_line(manager):
    systemd.notify("READY=1", "STATUS=bad\nMAINPID=1")
    assert manager.recv(100) == b"READY=1\nSTATUS=bad MAINPID=1"


async def test_the_watchdog_is_fed_only_by_the_process_that_it_watches(manager, monkeypatch):
    monkeypatch.setenv("WATCHDOG_USEC", "3000")
    monkeypatch.setenv("WATCHDOG_PID", str(os.getpid() + 1))
    await systemd.feed_watchdog()
    with pytest.raises(BlockingIOError):
        manager.recv(100)

    monkeypatch.delenv("WATCHDOG_PID")
    feeding = asyncio.create_task(systemd.feed_watchdog())
    for _ in range(2):
        assert await asyncio.get_running_loop().sock_recv(manager, 100) == b"WATCHDOG=1"
    feeding.cancel()
