"""Wires in the dashboard and what it remembers."""

import asyncio
import logging
import time
from collections.abc import Iterable
from itertools import islice

import orjson
from aiohttp import web

from gpulb.admin.events import Events
from gpulb.admin.guard import failure
from gpulb.admin.history import STEP, History, hourly_costs
from gpulb.admin.page import page_routes
from gpulb.admin.problems import find_problems
from gpulb.admin.recent import MOST_REQUESTS, RecentRequests
from gpulb.admin.usage import NO_USE, Use, total_of
from gpulb.admin.why import explain, summarize
from gpulb.app.feature import Feature, Json
from gpulb.core.fleet import OPERATOR
from gpulb.core.tenants import Account
from gpulb.metrics.traffic import TrafficCollector
from gpulb.proxy.site import Site

_REQUESTS_LISTED = 30
_MOST_WITH_ONE_ID = 10
_LIMITS = ("requests_per_minute", "tokens_per_minute", "max_concurrency")


class Dashboard(Feature):
    """It extends the status last, since it looks for problems in all of it."""

    name = "dashboard"

    def __init__(self, site: Site, traffic: TrafficCollector) -> None:
        super().__init__(site.scheduler)
        self._traffic = traffic
        self._events = Events()
        self._recent = RecentRequests(self.scheduler.router.policies)
        self._history = History(self.scheduler, traffic, self._recent, time.monotonic())
        self.scheduler.fleet.watchers.append(self._events)
        site.recorders.append(self._recent.record)

    def reconfigured(self) -> None:
        self._recent.name_policies(self.scheduler.router.policies)

    async def run(self) -> None:
        logger = logging.getLogger("gpulb")
        logger.addHandler(self._events)
        try:
            while True:
                await asyncio.sleep(STEP)
                self._history.step(time.monotonic(), time.time())
        finally:
            logger.removeHandler(self._events)

    def admin_routes(self) -> Iterable[web.AbstractRouteDef]:
        return [
            *page_routes(),
            web.get("/dashboard/past", self._past),
            web.get("/api/requests/{id:.+}", self._why),
        ]

    def extend_status(self, status: Json) -> None:
        history, costs, waits = self._history, hourly_costs(self.scheduler), self._longest_waits()
        for pool in status["pools"]:
            pool.update(
                longest_wait_seconds=round(waits.get(pool["name"], 0), 3),
                traffic=history.of_pool(pool["name"]),
                cost_per_hour=costs.get(pool["name"]),
            )
        for entry in status["backends"]:
            backend = self.scheduler.backends.at(entry["url"])  # None while it is leaving.
            entry.update(
                traffic=backend and history.of_backend(backend),
                cost_per_hour=backend and backend.config.cost_per_hour,
                drained=backend is not None and OPERATOR in backend.drains,
            )
        status["tenants"] = [self._describe_tenant(it) for it in self.scheduler.accounts]
        status["problems"] = find_problems(status, history.failed_lately)

    def hand_over(self) -> Json:
        return {"events": self._events.latest(), "points": self._points()}

    def take_over(self, state: Json) -> None:
        self._events.recall(state.get("events", ()))
        for pool, points in state.get("points", {}).items():
            self._history.recall(pool, points)

    async def _past(self, request: web.Request) -> web.Response:
        """For the page alone, which asks only for the points that it lacks."""
        try:
            since = float(request.query.get("since", 0))
        except ValueError:
            return failure(400, "since must be a Unix time")
        lists = {"latest": self._recent.latest(), "troubled": self._recent.latest_troubled()}
        past = {
            "time": time.time(),
            "points": self._points(since),
            "events": self._events.latest(),
            "requests": {
                kind: [
                    summarize(it) | {"attempts": len(it.attempts)}
                    for it in islice(requests, _REQUESTS_LISTED)
                ]
                for kind, requests in lists.items()
            },
        }
        return web.Response(body=orjson.dumps(past), content_type="application/json")

    async def _why(self, request: web.Request) -> web.Response:
        request_id = request.match_info["id"]
        if found := self._recent.find(request_id, _MOST_WITH_ONE_ID):
            return web.json_response({"requests": list(map(explain, found))})
        return failure(
            404,
            f"request {request_id!r} is not among the last {MOST_REQUESTS:,} that ended here; "
            "it may still be running, or have gone through another replica",
        )

    def _longest_waits(self) -> dict[str, float]:
        now = time.monotonic()
        waits: dict[str, float] = {}
        for lane, entries in self.scheduler.line.lanes.items():
            # A request that seeks a second backend may have spent its time on the first.
            arrivals = (it.request.arrived_at for _, _, it in entries if not it.failures)
            pool = lane.route.pool
            waits[pool] = max(waits.get(pool, 0), now - min(arrivals, default=now))
        return waits

    def _points(self, since: float = 0) -> Json:
        return {
            pool: [point for point in points if point["time"] > since]
            for pool, points in self._history.points.items()
        }

    def _describe_tenant(self, account: Account) -> Json:
        name = account.config.name
        tally = self._traffic.tenants.get(name)
        return {
            "name": name,
            "open_requests": len(account.tickets) + account.open_at_replicas,
            "limits": {limit: getattr(account.config, limit) for limit in _LIMITS},
            "last_minute": _describe_use(self._history.tenants.lately(name)),
            "total": _describe_use(total_of(tally) if tally else NO_USE),
        }


def _describe_use(use: Use) -> Json:
    return use._asdict() | {"tokens": use.tokens}
