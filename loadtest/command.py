"""What the load tests' command lines share."""

import math
import os
import platform
import signal
import sys
from collections.abc import Coroutine, Sequence
from pathlib import Path
from typing import Any, NoReturn

import uvloop


class LoadTestError(Exception):
    """The measurement could not be made. Shown without a traceback."""


def run(measurement: Coroutine[Any, Any, None]) -> NoReturn:
    # Children are in groups of their own, so SIGTERM too must unwind to end them.
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        uvloop.run(measurement)
    except LoadTestError as error:
        sys.exit(f"loadtest: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    sys.exit(0)


def count(text: str) -> int:
    """An argument that is a whole number above zero."""
    if (number := int(text)) < 1:
        raise ValueError(text)
    return number


def amount(text: str) -> float:
    """An argument that is a finite number above zero."""
    if not 0 < (number := float(text)) < math.inf:
        raise ValueError(text)
    return number


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    processor = next(names, platform.machine())
    return f"{processor}, {os.cpu_count()} cores, Python {platform.python_version()}"


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Aligned, so that it reads as well in a terminal as pasted into the docs."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]

    def line(cells: Sequence[str]) -> str:
        figures = map(str.rjust, cells[1:], widths[1:])
        return f"| {' | '.join([cells[0].ljust(widths[0]), *figures])} |"

    return "\n".join(map(line, [header, rule, *rows]))
