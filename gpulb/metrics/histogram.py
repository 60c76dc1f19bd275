"""A histogram with no lock, since the library's own costs the data path several times more."""

from bisect import bisect_left
from itertools import accumulate

BOUNDS = (0.005, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60, 120, 300, 600)


class Histogram:
    __slots__ = ("counts", "total")

    def __init__(self) -> None:
        self.counts = [0] * (len(BOUNDS) + 1)
        self.total = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(BOUNDS, seconds)] += 1
        self.total += seconds

    def buckets(self) -> list[tuple[str, int]]:
        labels = [*(str(float(bound)) for bound in BOUNDS), "+Inf"]
        return list(zip(labels, accumulate(self.counts), strict=True))
