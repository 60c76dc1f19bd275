"""Adds up what the other replicas' requests ask of each backend, for policies that weigh it."""

from collections.abc import Collection

from gpulb.core.backend import Backend
from gpulb.core.scheduler import Scheduler
from gpulb.core.sharing_policy import NO_WORK, SharingPolicy, Work
from gpulb.fleet.replicas.update import Update


class SharedWork:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

    def tell(self, update: Update) -> None:
        for backend in self._scheduler.backends:
            if backend.in_flight and (policy := self._policy_of(backend)):
                update.work[backend.url] = policy.work_on(backend)

    def add_up(self, others: Collection[Update], fresh: Collection[str], now: float) -> None:
        """Only replicas that are `fresh` are awaited, or a silent one would hold requests up."""
        totals: dict[str, Work] = {}
        for other in others:
            is_fresh = other.replica in fresh
            for url, (context, awaited) in other.work.items():
                so_far = totals.get(url, NO_WORK)
                totals[url] = so_far[0] + context, so_far[1] + awaited * is_fresh
        for backend in self._scheduler.backends:
            if policy := self._policy_of(backend):
                policy.work_elsewhere(backend, totals.get(backend.url, NO_WORK), now)

    def _policy_of(self, backend: Backend) -> SharingPolicy | None:
        policy = self._scheduler.router.policy_of(backend)
        return policy if isinstance(policy, SharingPolicy) else None
