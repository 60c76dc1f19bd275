"""Find how much traffic each policy gets from the same modelled GPUs, by simulation."""

import argparse
import math
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

from gpulb.sim.baselines import BASELINES
from gpulb.sim.chart import capacity_chart
from gpulb.sim.engine import EngineSpec
from gpulb.sim.readers import TraceError, read_trace
from gpulb.sim.scenario import Scenario, fleet_of
from gpulb.sim.search import capacity
from gpulb.sim.trace import Trace
from gpulb.sim.workloads import WORKLOADS, generate
from loadtest import command

OURS = "token_aware"
POLICIES = ("least_connections", *BASELINES, OURS)
FLEETS = {
    "same": fleet_of(*[EngineSpec()] * 8),
    "big": fleet_of(*[EngineSpec(kv_tokens=1_600_000)] * 8),
    "mixed": fleet_of(*[EngineSpec()] * 4, *[EngineSpec(speed=0.4, kv_tokens=210_000)] * 4),
}
FLEET_HEADINGS = {
    "same": "Eight equal GPUs",
    "big": "Eight equal GPUs with four times the cache",
    "mixed": "Four fast and four slow GPUs",
}
LABELS = {
    "least_connections": "least connections",
    "sglang": "SGLang rule",
    "llm_d_scores": "llm-d rule, scores",
    "llm_d_tokens": "llm-d rule, tokens",
    "dynamo": "Dynamo rule",
    "lmetric": "LMetric rule",
    OURS: OURS,
}

Capacities = Mapping[str, float]  # By policy.


class Case(NamedTuple):
    name: str
    trace: Trace
    scenario: Scenario


def headline_cases(mooncake: Trace) -> Iterator[Case]:
    for fleet, scenario in FLEETS.items():
        yield Case(f"Mooncake, {fleet}", mooncake, scenario)


def workload_cases(mooncake: Trace, azure: Trace) -> Iterator[Case]:
    for fleet in ("same", "mixed"):
        yield Case(f"Mooncake unstreamed, {fleet}", _unstreamed(mooncake), FLEETS[fleet])
    for fleet in ("same", "mixed"):
        yield Case(f"Azure, {fleet}", azure, FLEETS[fleet])
    yield Case("Azure unstreamed, mixed", _unstreamed(azure), FLEETS["mixed"])
    for workload in WORKLOADS:
        yield Case(f"generated {workload}, mixed", generate(workload, 3000, 0), FLEETS["mixed"])


def engine_cases(mooncake: Trace) -> Iterator[Case]:
    mixed = FLEETS["mixed"]
    yield Case("metrics 10 s old", mooncake, replace(mixed, metrics_age=10))
    yield Case("no metrics", mooncake, replace(mixed, metrics_age=None))
    for factor, word in ((5, "× 5"), (0.2, "÷ 5")):
        yield Case(f"all times {word}", mooncake, _scaled(mixed, prefill=factor, decode=factor))
        yield Case(f"prefill time {word}", mooncake, _scaled(mixed, prefill=factor))
        yield Case(f"decode time {word}", mooncake, _scaled(mixed, decode=factor))
        yield Case(f"KV capacity {word}", mooncake, _scaled(mixed, kv=factor))


def _unstreamed(trace: Trace) -> Trace:
    return [replace(arrival, stream=False) for arrival in trace]


def _scaled(scenario: Scenario, prefill: float = 1, decode: float = 1, kv: float = 1) -> Scenario:
    """A slower engine gets a looser SLO, since it could not meet the usual one even when idle."""
    nodes = []
    for node in scenario.nodes:
        engine = node.engine.slowed(prefill=prefill, decode=decode)
        nodes.append(node._replace(engine=replace(engine, kv_tokens=round(engine.kv_tokens * kv))))
    slo, first, rest = scenario.slo, max(prefill, 1), max(prefill, decode, 1)
    slo = replace(
        slo,
        first_token=slo.first_token * first,
        per_prompt_token=slo.per_prompt_token * first,
        rest=slo.rest * rest,
        per_output_token=slo.per_output_token * rest,
    )
    return replace(scenario, nodes=tuple(nodes), slo=slo)


def measure(case: Case) -> Capacities:
    found: dict[str, float] = {}
    for policy in POLICIES:
        command.progress(f"{case.name}: {policy}")
        guess = max((rate for rate in found.values() if 0 < rate < math.inf), default=1.0)
        found[policy] = capacity(case.trace, case.scenario, policy, guess=guess)
    return found


def leads(found: Capacities) -> list[float]:
    """Over least connections, the SGLang rule, and the best of all the others."""
    best = max(rate for policy, rate in found.items() if policy != OURS)
    others = (found["least_connections"], found["sglang"], best)
    return [found[OURS] / other if other else math.inf for other in others]


def table(results: Mapping[str, Capacities]) -> str:
    header = ["", *map(LABELS.__getitem__, POLICIES), "÷ least conn.", "÷ SGLang", "÷ best"]
    rows = [
        [name, *(f"{figure:.2f}" for figure in (*map(found.__getitem__, POLICIES), *leads(found)))]
        for name, found in results.items()
    ]
    return command.markdown_table(header, rows)


def headline(results: Mapping[str, Capacities]) -> str:
    means = map(geometric_mean, zip(*map(leads, results.values()), strict=True))
    return "Geometric mean: {:.2f}× least connections, {:.2f}× SGLang, {:.2f}× the best.".format(
        *means
    )


def chart(results: Mapping[str, Capacities]) -> str:
    panels = {
        heading: {LABELS[policy]: rate for policy, rate in found.items()}
        for heading, found in zip(FLEET_HEADINGS.values(), results.values(), strict=True)
    }
    return capacity_chart(
        "Traffic served with 90% of requests within the SLO",
        "As a multiple of a Mooncake chat trace's own rate. Simulated, on modelled engines.",
        panels,
    )


def trace_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--mooncake", type=Path, required=True, metavar="FILE", help="its first 3,000 are used")
    add("--azure", type=Path, metavar="FILE", help="also run other workloads; 6,000 are used")
    add("--only", nargs="+", metavar="ROW", help="run just the rows with these names")


def read_traces(args: argparse.Namespace) -> tuple[Trace, Trace | None]:
    try:
        return read_trace(args.mooncake, 3000), args.azure and read_trace(args.azure, 6000)
    except TraceError as error:
        sys.exit(f"loadtest: {error}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m loadtest.capacity", description=__doc__)
    trace_options(parser)
    add = parser.add_argument
    add("--engines", action="store_true", help="also run other engines, and poorer metrics")
    add("--chart", type=Path, metavar="FILE", help="draw the first table, as SVG")
    args = parser.parse_args()
    mooncake, azure = read_traces(args)
    results = _measure_all(headline_cases(mooncake), args.only)
    if len(results) == len(FLEETS):
        print(headline(results), end="\n\n", flush=True)
        if args.chart:
            args.chart.write_text(chart(results), encoding="utf-8")
    if azure:
        _measure_all(workload_cases(mooncake, azure), args.only)
    if args.engines:
        _measure_all(engine_cases(mooncake), args.only)


def _measure_all(cases: Iterator[Case], only: list[str] | None) -> dict[str, Capacities]:
    results = {case.name: measure(case) for case in cases if not only or case.name in only}
    if results:
        print(table(results), end="\n\n", flush=True)
    return results


if __name__ == "__main__":
    main()
