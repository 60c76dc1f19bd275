"""Modelled engines in a process of their own, so that they do not share the client's loop."""

import asyncio
import sys
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

from gpulb.sim.engine import EngineSpec
from loadtest.processes import spawn


@asynccontextmanager
async def modelled_engines(specs: Sequence[EngineSpec]) -> AsyncIterator[list[str]]:
    """Yield their URLs. Only a spec's speed and KV capacity are passed on."""
    engines = [f"{spec.speed}:{spec.kv_tokens}" for spec in specs]
    with tempfile.TemporaryDirectory(prefix="loadtest-engines-") as directory:
        command = [sys.executable, "-m", "gpulb.sim.server", *engines]
        async with spawn(command, Path(directory, "log")) as process:
            while len(urls := _urls(process.log)) < len(specs):
                process.require_running("the modelled fleet")
                await asyncio.sleep(0.05)
            yield urls


def _urls(log: Path) -> list[str]:
    return [line for line in log.read_text().splitlines() if line.startswith("http://")]
