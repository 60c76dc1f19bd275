"""The document behind /api/status."""

from gpulb import __version__
from gpulb.core.backend import Backend, State
from gpulb.core.scheduler import Scheduler
from gpulb.wire.jsonbody import Json


def describe_status(scheduler: Scheduler) -> Json:
    queued = scheduler.line.by_pool()
    leaving = {"state": State.DRAINING, "reason": "removed; finishing its requests"}
    return {
        "version": __version__,
        "pools": [
            {"name": name, "policy": scheduler.config.policy_of(name), "queued": queued[name]}
            for name in scheduler.pool_names
        ],
        "backends": [
            *(_describe(backend, scheduler) for backend in scheduler.backends),
            *(_describe(backend, scheduler) | leaving for backend in scheduler.backends.leaving()),
        ],
    }


def _describe(backend: Backend, scheduler: Scheduler) -> Json:
    learned = scheduler.router.policy_of(backend).learned(backend)
    return {
        "name": backend.name,
        "url": backend.url,
        "pool": backend.pool,
        "state": backend.state,
        "reason": backend.reason,
        "weight": _plain(backend.config.weight),
        "effective_weight": _plain(backend.weight),
        "in_flight": backend.in_flight,
        "max_concurrency": backend.config.max_concurrency,
        "engine": backend.info.engine if backend.health.ever_reached else None,
        "models": list(backend.models),
        "labels": dict(backend.labels),
        "prefill_tokens_per_second": learned.get("prefill_tokens_per_second"),
        "decode_tokens_per_second": learned.get("decode_tokens_per_second"),
    }


def _plain(number: float) -> float:
    """So that a weight of 2 reads as 2."""
    return int(number) if number == int(number) else round(number, 4)
