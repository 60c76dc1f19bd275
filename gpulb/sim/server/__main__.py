"""Run modelled engines on loopback until stopped. Prints each one's URL once it listens."""

import argparse
import asyncio
import math
import signal
import sys
from contextlib import AsyncExitStack, suppress

import uvloop

from gpulb.sim.engine import EngineSpec
from gpulb.sim.server import MODEL, EngineServer


def _engine(text: str) -> EngineSpec:
    speed, _, kv_tokens = text.partition(":")
    with suppress(ValueError):
        spec = EngineSpec(speed=float(speed), kv_tokens=int(kv_tokens or EngineSpec().kv_tokens))
        if 0 < spec.speed < math.inf and spec.kv_tokens > 0:
            return spec
    raise argparse.ArgumentTypeError(f"{text!r} is not like 1 or 0.4:210000")


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m gpulb.sim.server", description=__doc__)
    parser.add_argument(
        "engines",
        nargs="*",
        type=_engine,
        default=[EngineSpec()],
        metavar="SPEED[:KV_TOKENS]",
        help="one for each engine; 1 is an 8B model on an H100 (default: 1:420000)",
    )
    parser.add_argument("--port", type=int, default=0, help="the first one's (default: any)")
    parser.add_argument("--model", default=MODEL, help=f"the name they serve (default: {MODEL})")
    return parser.parse_args()


async def _serve(specs: list[EngineSpec], model: str, first_port: int) -> None:
    stopped = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopped.set)
    async with AsyncExitStack() as stack:
        for index, spec in enumerate(specs):
            server = EngineServer(spec, model=model, port=first_port and first_port + index)
            await stack.enter_async_context(server)
            print(server.url, flush=True)
        await stopped.wait()


if __name__ == "__main__":
    args = _parse_arguments()
    try:
        uvloop.run(_serve(args.engines, args.model, args.port))
    except (OSError, OverflowError) as error:
        sys.exit(f"cannot listen: {error}")
