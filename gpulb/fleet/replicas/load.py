"""Adds up the other replicas' requests on each backend, and in each queue."""

from collections.abc import Collection, Iterable, Mapping
from itertools import chain

from gpulb.core.backend import Backend
from gpulb.core.scheduler import Scheduler
from gpulb.fleet.replicas.update import Update


class SharedLoad:
    def __init__(self, scheduler: Scheduler) -> None:
        self.in_flight: Mapping[str, int] = {}  # The others' requests, by backend URL.
        self._scheduler = scheduler

    def tell(self, update: Update) -> None:
        roster, line = self._scheduler.backends, self._scheduler.line
        backends = chain(roster, roster.leaving())
        update.in_flight = {it.url: it.in_flight for it in backends if it.in_flight}
        update.jobs_in_flight = self._scheduler.background.running_by_url()
        update.queued = dict(line.by_pool())
        for lane, entries in line.lanes.items():
            for backend in lane.route.match.backends if lane.route.match else ():
                if backend.config.max_concurrency is not None:
                    update.wanted[backend.url] = update.wanted.get(backend.url, 0) + len(entries)

    def add_up(self, others: Collection[Update], now: float) -> None:
        """`others` are the latest updates of all the replicas that are still heard."""
        scheduler, totals = self._scheduler, _sum(it.in_flight for it in others)
        before, self.in_flight = self.in_flight, totals
        scheduler.queued_at_replicas = _sum(it.queued for it in others)
        scheduler.background.at_replicas = _sum(it.jobs_in_flight for it in others)
        waiting = [other for other in others if other.wanted]
        rivals = sum(other.is_placing for other in others)
        for backend in scheduler.backends:
            count, unseen = totals.get(backend.url, 0), 0
            if (rush := backend.in_flight - backend.announced - 1) > 0:
                # Our rivals' part in a rush can take until the next update to show.
                unseen = max(0, rivals * rush - max(0, count - before.get(backend.url, 0)))
            if waiting:
                unseen = max(unseen, sum(_owed(backend, it, len(others) + 1) for it in waiting))
            known = (backend.replicas_in_flight, backend.rivals, backend.announced)
            if known != (count + unseen, rivals, backend.in_flight):
                scheduler.fleet.replicas_reported(backend, count + unseen, now, rivals)


def _sum(counts: Iterable[Mapping[str, int]]) -> dict[str, int]:
    totals: dict[str, int] = {}
    for each in counts:
        for name, count in each.items():
            totals[name] = totals.get(name, 0) + count
    return totals


def _owed(backend: Backend, other: Update, replicas: int) -> int:
    """Places left free for a replica that waits with less than its share of `max_concurrency`.

    Whoever frees a place knows of it first, and could otherwise keep it for ever.
    """
    if backend.config.max_concurrency is None or backend.drains:
        return 0
    short = backend.config.max_concurrency // replicas - other.in_flight.get(backend.url, 0)
    return max(0, min(short, other.wanted.get(backend.url, 0)))
