"""Each pool's traffic: the last minute in figures, and the last quarter of an hour for charts."""

from collections import defaultdict, deque
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple, TypeVar

from gpulb.admin.recent import PastRequest, RecentRequests
from gpulb.admin.usage import Meters, Use, added_up
from gpulb.core.backend import Backend, State
from gpulb.core.scheduler import Scheduler
from gpulb.metrics.traffic import TrafficCollector
from gpulb.wire.jsonbody import Json

STEP = 2.0
STEPS_A_MINUTE = 30
STEPS_A_POINT = 5  # Tokens count when a request ends, so one step alone would be jagged.
MOST_POINTS = 450
MOST_SAMPLED = 200  # Requests a step, for percentiles and cache hits. Counts are exact.

_T = TypeVar("_T")


class Interval(NamedTuple):
    """One pool, for one step."""

    seconds: float
    use: Use
    cost: float | None
    first_tokens: list[float]
    cached_tokens: int
    judged_tokens: int  # Of the prompts whose engine said how much was cached.


class History:
    def __init__(
        self, scheduler: Scheduler, traffic: TrafficCollector, recent: RecentRequests, now: float
    ) -> None:
        self.backends = Meters(traffic.backends, STEPS_A_MINUTE)
        self.tenants = Meters(traffic.tenants, STEPS_A_MINUTE)
        self.points: dict[str, deque[Json]] = {}
        self.failed_lately = 0
        self._scheduler = scheduler
        self._recent = recent
        self._intervals: dict[str, deque[Interval]] = {}
        self._last_minute: dict[str, Json] = {}
        self._failures: deque[int] = deque(maxlen=STEPS_A_MINUTE)
        self._steps_at = deque([now], maxlen=STEPS_A_MINUTE + 1)

    def of_pool(self, pool: str) -> Json:
        return self._last_minute.get(pool) or _figures([])

    def of_backend(self, backend: Backend) -> Json:
        return _rates(self.backends.lately(backend), self._steps_at[-1] - self._steps_at[0])

    def recall(self, pool: str, points: Sequence[Json]) -> None:
        self.points[pool] = deque(points, maxlen=MOST_POINTS)

    def step(self, now: float, unix_time: float) -> None:
        since, pools = self._steps_at[-1], self._scheduler.pool_names
        self._steps_at.append(now)
        self.tenants.step()
        news = self.backends.step()
        self._failures.append(sum(use.failed for use in news.values()))
        self.failed_lately = sum(self._failures)

        uses, requests = defaultdict(list), defaultdict(list)
        for backend, use in news.items():
            uses[backend.pool if backend else None].append(use)
        for request in self._recent.sample(since, MOST_SAMPLED):
            requests[request.attempts[-1].pool if request.attempts else None].append(request)
        prices, queued = hourly_costs(self._scheduler), self._scheduler.line.by_pool()

        self._intervals = _for_pools(pools, self._intervals, STEPS_A_MINUTE)
        self.points = _for_pools(pools, self.points, MOST_POINTS)
        for pool, intervals in self._intervals.items():
            use, price = added_up(uses[pool]), prices.get(pool)
            intervals.append(_interval(now - since, use, price, requests[pool]))
            point = _figures(list(islice(reversed(intervals), STEPS_A_POINT)))
            self.points[pool].append(point | {"time": round(unix_time, 1), "queued": queued[pool]})
        self._last_minute = {pool: _figures(kept) for pool, kept in self._intervals.items()}


def hourly_costs(scheduler: Scheduler) -> dict[str, float]:
    """By pool, of the backends that seem switched on. One missing price makes it unknown."""
    prices = defaultdict(list)
    for backend in scheduler.backends:
        if backend.state is State.STARTING or not backend.health.unreachable:
            prices[backend.pool].append(backend.config.cost_per_hour)
    known = {pool: each for pool, each in prices.items() if None not in each}
    return {pool: round(sum(filter(None, each)), 6) for pool, each in known.items()}


def _for_pools(pools: list[str], kept: dict[str, deque[_T]], most: int) -> dict[str, deque[_T]]:
    return {pool: kept.get(pool) or deque(maxlen=most) for pool in pools}


def _interval(
    seconds: float, use: Use, hourly_cost: float | None, requests: list[PastRequest]
) -> Interval:
    judged = [it.usage for it in requests if it.usage and it.usage.cached_tokens is not None]
    return Interval(
        seconds,
        use,
        cost=None if hourly_cost is None else hourly_cost * seconds / 3600,
        first_tokens=[wait for it in requests if (wait := it.first_token_seconds) is not None],
        cached_tokens=sum(usage.cached_tokens or 0 for usage in judged),
        judged_tokens=sum(usage.prompt_tokens for usage in judged),
    )


def _figures(intervals: Sequence[Interval]) -> Json:
    waits = sorted(wait for it in intervals for wait in it.first_tokens)
    priced = [it for it in intervals if it.cost is not None]
    return _rates(added_up(it.use for it in intervals), sum(it.seconds for it in intervals)) | {
        "first_token_p50_seconds": _percentile(waits, 0.5),
        "first_token_p95_seconds": _percentile(waits, 0.95),
        "cache_hit_ratio": _ratio(
            sum(it.cached_tokens for it in intervals), sum(it.judged_tokens for it in intervals)
        ),
        "cost_per_million_tokens": _ratio(
            sum(it.cost or 0 for it in priced), sum(it.use.tokens for it in priced) / 1e6
        ),
    }


def _rates(use: Use, seconds: float) -> Json:
    return {
        "requests_per_second": _ratio(use.requests, seconds),
        "prompt_tokens_per_second": _ratio(use.prompt_tokens, seconds),
        "output_tokens_per_second": _ratio(use.output_tokens, seconds),
    }


def _percentile(ordered: list[float], share: float) -> float | None:
    return round(ordered[int(share * len(ordered))], 4) if ordered else None


def _ratio(part: float, whole: float) -> float | None:
    return round(part / whole, 4) if whole else None
