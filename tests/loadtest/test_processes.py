import asyncio
import sys

import pytest

from loadtest.command import LoadTestError
from loadtest.processes import spawn

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

BUSY_GRANDCHILD = """
import os, time
if os.fork() == 0:
    ballast = b"x" * 50_000_000
    while time.process_time() < 0.2: pass
    print("done", flush=True)
time.sleep(60)
"""


async def test_a_childs_children_are_measured_and_ended_with_it(tmp_path):
    async with spawn([sys.executable, "-c", BUSY_GRANDCHILD], tmp_path / "log") as process:
        while "done" not in process.tail():
            await asyncio.sleep(0.01)
        assert process.cpu_seconds() > 0.15
        assert process.resident_bytes() > 50_000_000
    while process.resident_bytes():
        await asyncio.sleep(0.01)


async def test_an_early_exit_is_reported_with_its_last_words(tmp_path):
    async with spawn(["sh", "-c", "echo no such port; exit 3"], tmp_path / "log") as process:
        with pytest.raises(LoadTestError, match=r"it exited with status 3\s+no such port"):
            while True:
                process.require_running("it")
                await asyncio.sleep(0.01)
