"""Tokens a second from modelled engines through gpulb, beside calling the engines directly."""

import argparse
import asyncio
import itertools
from collections.abc import Sequence
from contextlib import AsyncExitStack
from time import perf_counter

from gpulb.sim.engine import EngineSpec
from gpulb.sim.server import MODEL
from loadtest import balancers, command
from loadtest.chat import Chat
from loadtest.engines import modelled_engines

PROMPT_TOKENS = 256
OUTPUT_TOKENS = 128
_serials = itertools.count()


async def tokens_per_second(urls: Sequence[str], concurrency: int, rounds: int) -> float:
    """Each of `concurrency` clients asks `rounds` times in a row. They share `urls` evenly."""

    async def client(chat: Chat) -> int:
        prompts = (f"{next(_serials)} ".ljust(4 * PROMPT_TOKENS, "x") for _ in range(rounds))
        return sum([(await chat.ask(MODEL, p, OUTPUT_TOKENS)).output_tokens for p in prompts])

    async with AsyncExitStack() as stack:
        chats = [await stack.enter_async_context(Chat(url)) for url in urls]
        started = perf_counter()
        tokens = await asyncio.gather(*(client(chats[i % len(chats)]) for i in range(concurrency)))
        return sum(tokens) / (perf_counter() - started)


async def _column(backends: int, args: argparse.Namespace) -> list[str]:
    cells = []
    async with (
        modelled_engines([EngineSpec(speed=args.speed)] * backends) as urls,
        balancers.start("gpulb", urls) as gpulb,
    ):
        await tokens_per_second([gpulb.url], 2 * backends, rounds=1)  # To warm both processes up.
        for concurrency in args.concurrency:
            direct = await tokens_per_second(urls, concurrency, args.rounds)
            balanced = await tokens_per_second([gpulb.url], concurrency, args.rounds)
            cells.append(f"{balanced:,.0f} ({balanced / direct:.1%})")
            command.progress(f"{backends} backends, {concurrency} at once: {cells[-1]}")
    return cells


async def _measure(args: argparse.Namespace) -> None:
    columns = [await _column(backends, args) for backends in args.backends]
    header = ["requests at once", *(f"{n} backend{'s' * (n > 1)}" for n in args.backends)]
    rows = list(zip(map(str, args.concurrency), *columns, strict=True))
    print(command.markdown_table(header, rows))
    print("\nOutput tokens a second through gpulb (and as a share of direct calls').")
    print(f"The engines are modelled. {command.machine()}.")


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m loadtest.throughput", description=__doc__)
    add, count = parser.add_argument, command.count
    add("--backends", nargs="+", type=count, default=[1, 2, 4, 8], metavar="N")
    add("--concurrency", nargs="+", type=count, default=[1, 4, 16, 64, 128], metavar="N")
    add("--rounds", type=count, default=3, help="requests from each client (default: 3)")
    add("--speed", type=command.amount, default=1.0, help="of each engine (default: 1, an H100)")
    return parser.parse_args()


if __name__ == "__main__":
    command.run(_measure(_parse_arguments()))
