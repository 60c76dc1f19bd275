"""Measure what replicas keep of one process's capacity, and what their sharing costs."""

import argparse
import asyncio
import math
import random
import shutil
import statistics
import sys
import tempfile
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from gpulb.sim.readers import TraceError, read_trace
from gpulb.sim.replicas import ReplicaSimulation
from gpulb.sim.scenario import Scenario
from gpulb.sim.trace import Trace
from loadtest import balancers, command
from loadtest.balancers import Balancer
from loadtest.capacity import FLEETS
from loadtest.overhead.backend import canned_backends
from loadtest.overhead.cases import request_cost
from loadtest.processes import LOOPBACK, free_ports, spawn

REPLICAS = 4
BACKENDS = 8
PRECISION = 1.02
LOWEST_SHARE = 0.4  # Of one process's capacity. The search ends there, since slow runs take long.
SIZES = {"1 KB": 1024, "48 KB": 48 * 1024}
SETUPS = {
    "one process": (1, False),
    "four replicas": (REPLICAS, True),
    "four that share nothing": (REPLICAS, False),
}


def copes(trace: Trace, scenario: Scenario, replicas: int, share: bool, rate: float) -> bool:
    simulation = ReplicaSimulation(trace, scenario, rate, replicas, share=share)
    allowed = math.floor(len(trace) * (1 - scenario.slo.attainment) + 1e-9)
    simulation.run(most_misses=allowed)
    return simulation.missed <= allowed


def spread(trace: Trace, seconds: float) -> Trace:
    rng = random.Random(0)
    moved = (replace(it, time=it.time + rng.uniform(0, seconds)) for it in trace)
    return sorted(moved, key=lambda arrival: arrival.time)


def compare_capacity(trace: Trace, scenario: Scenario) -> str:
    found: dict[str, float] = {}
    for name, setup in SETUPS.items():
        command.progress(name)
        passes = partial(copes, trace, scenario, *setup)
        good, bad, rate = 0.0, math.inf, max(found.values(), default=1.0)
        lowest = rate * LOWEST_SHARE if found else 1 / 64
        while bad > good * PRECISION and lowest < rate < 64:
            good, bad = (rate, bad) if passes(rate) else (good, rate)
            rate = math.sqrt(good * bad) if good and bad < math.inf else good * 1.15 or bad / 1.15
        found[name] = good
    alone = next(iter(found.values())) or math.nan
    rows = [
        [name, f"{rate:.2f}", f"{rate / alone:.0%}"] if rate else [name, "-", "too little to find"]
        for name, rate in found.items()
    ]
    return command.markdown_table(["", "× the trace's rate", "of one process"], rows)


async def compare_cost(server: str, repeats: int, seconds: float) -> None:
    async with AsyncExitStack() as stack:
        backends = await stack.enter_async_context(canned_backends(BACKENDS))
        directory, [port] = stack.enter_context(tempfile.TemporaryDirectory()), free_ports(1)
        options = ["--bind", LOOPBACK, "--port", str(port), "--save", "", "--dir", directory]
        redis = await stack.enter_async_context(spawn([server, *options], Path(directory, "log")))
        groups = []
        for settings in ({}, {"replicas": {"redis": f"redis://{LOOPBACK}:{port}"}}):
            start = partial(balancers.start, "gpulb", backends.urls, settings=settings)
            groups.append([await stack.enter_async_context(start()) for _ in range(REPLICAS)])
        redis.require_running(server)
        rows = []
        for title, size in SIZES.items():
            command.progress(title)
            turns = [[await _cost(it, size, seconds) for it in groups] for _ in range(repeats + 1)]
            apart, shared = map(statistics.median, zip(*turns[1:], strict=True))  # Once warm.
            rows.append([title, f"{apart:.0f}", f"{shared:.0f}", f"{shared / apart - 1:+.0%}"])
        if any("out of touch" in it.process.log.read_text() for it in groups[1]):
            raise command.LoadTestError("a replica lost touch with Redis, so it shared too little")
    header = ["CPU µs per request", "sharing nothing", "sharing", "added"]
    print(f"{command.markdown_table(header, rows)}\n\nMedians. {command.machine()}.")


async def _cost(group: Sequence[Balancer], size: int, seconds: float) -> float:
    """All are loaded at once, so that each also pays for hearing of the others' requests."""
    costs = await asyncio.gather(*(request_cost(it, size, seconds) for it in group))
    return statistics.fmean(costs)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m loadtest.replicas", description=__doc__)
    cases = parser.add_subparsers(dest="case", required=True)
    add = cases.add_parser("capacity", help="by simulation, on modelled engines").add_argument
    add("trace", type=Path, metavar="FILE")
    add("--requests", type=command.count, default=3000, help="of the trace (default: 3000)")
    add(
        "--spread",
        type=command.amount,
        default=0,
        metavar="SECONDS",
        help="delay each request by up to this, for a trace whose times are rounded",
    )
    add("--fleet", choices=FLEETS, default="mixed", help="default: mixed")
    add = cases.add_parser("cpu", help="with real processes, before canned backends").add_argument
    add("--server", default="valkey-server", metavar="PROGRAM", help="default: valkey-server")
    add("--repeats", type=command.count, default=5, help="default: 5")
    add("--seconds", type=command.amount, default=2, help="of each repeat (default: 2)")
    args = parser.parse_args()
    if args.case == "cpu":
        if shutil.which(args.server) is None:
            sys.exit(f"loadtest: {args.server} is not installed; name one with --server")
        command.run(compare_cost(args.server, args.repeats, args.seconds))
    try:
        trace = read_trace(args.trace, args.requests)
    except TraceError as error:
        sys.exit(f"loadtest: {error}")
    print(compare_capacity(spread(trace, args.spread), FLEETS[args.fleet]))


if __name__ == "__main__":
    main()
