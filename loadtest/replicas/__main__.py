"""Measure what replicas keep of one process's capacity, and what their sharing costs."""

import argparse
from pathlib import Path

from loadtest import command
from loadtest.capacity import (
    read_traces,
    trace_options,
)
from loadtest.replicas import SETUPS, hearing
from loadtest.replicas.simulated import all_cases, compare_capacity
from loadtest.replicas.sockets import compare_cost, compare_latency


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m loadtest.replicas", description=__doc__)
    cases = parser.add_subparsers(dest="case", required=True)
    simulated = cases.add_parser("capacity", help="by simulation, on modelled engines")
    trace_options(simulated)
    simulated.add_argument("--seed", type=int, default=0, help="for who gets each request")
    real = argparse.ArgumentParser(add_help=False)
    real.add_argument("--server", default="valkey-server", help="default: valkey-server")
    add = cases.add_parser("replay", parents=[real], help="before modelled engines").add_argument
    add("--trace", type=Path, required=True, help="as for `gpulb simulate`")
    add("--requests", type=command.count, default=1500, help="the first N (default: 1500)")
    add("--rate", type=command.amount, default=1.0, help="a multiple of the trace's (default: 1)")
    add = cases.add_parser("cpu", parents=[real], help="before canned backends").add_argument
    add("--repeats", type=command.count, default=15, help="default: 15")
    add("--seconds", type=command.amount, default=2, help="of each repeat (default: 2)")
    cases.add_parser("hearing", help="each replica's share of the talk, by the group's size")
    args = parser.parse_args()
    if args.case == "hearing":
        print(hearing.table())
        return
    if args.case == "replay":
        command.run(compare_latency(args.server, args.trace, args.requests, args.rate))
    if args.case == "cpu":
        command.run(compare_cost(args.server, args.repeats, args.seconds))
    chosen = [it for it in all_cases(*read_traces(args)) if not args.only or it.name in args.only]
    header = ["", *SETUPS]
    print(command.markdown_table(header, [compare_capacity(it, args.seed) for it in chosen]))


if __name__ == "__main__":
    main()
