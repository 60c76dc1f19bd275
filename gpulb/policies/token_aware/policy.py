import math
import random
from collections.abc import Mapping, Sequence
from weakref import WeakValueDictionary

from gpulb.core.backend import Backend
from gpulb.core.policy import Policy
from gpulb.core.request import Request
from gpulb.core.ticket import Attempt, Outcome
from gpulb.policies.token_aware.affinity import Affinity, Match, tokens_within
from gpulb.policies.token_aware.cache import Cache
from gpulb.policies.token_aware.holding import opens_at
from gpulb.policies.token_aware.ledger import Flight, Ledger, prefill_work
from gpulb.policies.token_aware.peers import Peers
from gpulb.policies.token_aware.pricing import opaque_prices, prices
from gpulb.policies.token_aware.speeds import FORGET_AFTER, Rates

SHORTLIST = 24
TIE = 1.03
TIE_SECONDS = 0.003
STAY = 1.3
STAY_SECONDS = 0.05
SIZE_DELAY = 100
IMPATIENCE = 2
REPRICE = 0.25
_NEVER_PREFILLED = (Outcome.UNREACHABLE, Outcome.OVERLOADED, Outcome.REJECTED)


class TokenAware(Policy):
    """The backend on which a request adds the least delay, to itself and to everyone else."""

    def __init__(self, rng: random.Random | None = None) -> None:
        self._rng = rng or random.Random()
        self._affinity = Affinity()
        self._ledgers: dict[Backend, Ledger] = {}
        self._peers: WeakValueDictionary[tuple[str, str], Peers] = WeakValueDictionary()
        self._flights: dict[Attempt, Flight] = {}
        self._match: Match | None = None  # From `choose`, for the `started` that follows it.
        self._offered: Sequence[Backend] = ()
        self._offered_ledgers: list[Ledger] = []
        self._offered_set: frozenset[Backend] = frozenset()
        self._turn = 0
        self._holds: dict[Request, tuple[Ledger, float]] = {}
        self._ask_again_at = 0.0
        self._doubt_at = 0.0
        self._prefill_seconds = 0.0

    def choose(self, request: Request, candidates: Sequence[Backend], now: float) -> Backend | None:
        if self._holds and (hold := self._holds.get(request)):
            ledger, until = hold
            if now < until:
                self._ask_again_at = min(until, opens_at(ledger, request, now))
                if self._ask_again_at > now:
                    return None
            del self._holds[request]
        if candidates is not self._offered:
            self._offered, self._offered_set = candidates, frozenset()
            self._offered_ledgers = []
        if now >= self._doubt_at:
            self._doubt_idle_backends(now)
        ledgers = self._offered_ledgers or self._shortlist(candidates)
        if not request.prompt_bytes:
            return self._cheapest(ledgers, opaque_prices(ledgers)).backend
        self._match = match = self._affinity.match(
            request, ledgers[0].peers.openings, len(candidates)
        )
        if len(candidates) > SHORTLIST:
            ledgers = ledgers + self._holders_among(candidates, match)
        costs = prices(match, ledgers, now)
        best = self._familiar(match, ledgers, costs) or self._cheapest(ledgers, costs)
        if request.generates and now < request.hold_until:
            self._ask_again_at = opens_at(best, request, now)
            if self._ask_again_at > now and not any(map(_has_free_slot, candidates)):
                limit = costs[ledgers.index(best)] + IMPATIENCE * (now - request.arrived_at)
                for cost, i in sorted((c, i) for i, c in enumerate(costs) if c <= limit):
                    if opens_at(ledgers[i], request, now) <= now:
                        return ledgers[i].backend
                if len(self._holds) > 256:
                    self._holds.clear()
                if not best.backend.info.slots:
                    self._holds[request] = best, min(now + REPRICE, request.hold_until)
                return None
        return best.backend

    def ask_again_at(self, now: float) -> float:
        return self._ask_again_at

    def queue_order(self, request: Request) -> float:
        runs = self._affinity.index.match(request.prefix_hashes)
        cached = 0
        for end, holders in runs:
            if any(c.written - stamp < c.reach for c, stamp in holders.items()):
                cached = tokens_within(request, end)
        seconds = self._prefill_seconds * prefill_work(request.prompt_tokens, cached)
        return request.arrived_at + SIZE_DELAY * seconds

    def started(self, attempt: Attempt, now: float) -> None:
        request, ledger = attempt.request, self._ledger(attempt.backend)
        match, self._match = self._match, None
        if match is None or match.request is not request:
            match = self._affinity.match(request, ledger.peers.openings, 1)
        cache = ledger.cache
        written = cache.written
        self._flights[attempt] = flight = ledger.open(attempt, match.cached.get(cache, 0), now)
        for end, holders in reversed(match.runs):
            if cache in holders:
                flight.known_blocks, flight.known_age = end, written - holders[cache]
                break
        self._affinity.record(match, cache, ledger.peers.openings)
        self._turn += 1
        ledger.last_used = self._turn
        self._prefill_seconds = ledger.peers.typical.prefill / (attempt.backend.config.weight or 1)

    def first_token(self, attempt: Attempt, now: float) -> None:
        flight = self._flights[attempt]
        flight.ledger.first_token(attempt, flight, now)

    def ended(self, attempt: Attempt, now: float) -> None:
        flight, request, usage = self._flights.pop(attempt), attempt.request, attempt.usage
        ledger = flight.ledger
        ledger.close(attempt, flight, now)
        if attempt.outcome in _NEVER_PREFILLED:
            self._affinity.index.forget(request.prefix_hashes, flight.known_blocks, ledger.cache)
        elif usage and usage.cached_tokens is not None and flight.known_blocks:
            share = request.prefix_ends[flight.known_blocks - 1] / request.prompt_bytes
            sent_before = int(share * usage.prompt_tokens)
            ledger.cache.correct(flight.known_age, sent_before, usage.cached_tokens)

    def restarted(self, backend: Backend) -> None:
        if ledger := self._ledgers.get(backend):
            ledger.cache.written += 1e12

    def removed(self, backend: Backend) -> None:
        if ledger := self._ledgers.pop(backend, None):
            ledger.cache.written = math.inf
        self._offered = ()

    def learned(self, backend: Backend) -> Mapping[str, float]:
        ledger = self._ledgers.get(backend)
        if ledger is None or ledger.speeds.own is None:
            return {}
        own, weight = ledger.speeds.own, backend.config.weight or 1
        return {
            "prefill_tokens_per_second": weight / own.prefill,
            "decode_tokens_per_second": weight / own.step,
        }

    def recall(self, backend: Backend, learned: Mapping[str, float]) -> None:
        prefill = learned.get("prefill_tokens_per_second", 0)
        decode = learned.get("decode_tokens_per_second", 0)
        if 0 < prefill < math.inf and 0 < decode < math.inf:
            weight = backend.config.weight or 1
            self._ledger(backend).speeds.assume(Rates(weight / prefill, weight / decode))

    def _ledger(self, backend: Backend) -> Ledger:
        ledger = self._ledgers.get(backend)
        if ledger is None:
            group = (backend.pool, next(iter(backend.models), ""))
            peers = self._peers.get(group) or self._peers.setdefault(group, Peers())
            self._ledgers[backend] = ledger = Ledger(backend, peers)
            ledger.last_used = -self._rng.randrange(1 << 30)
            self._affinity.index.size_for(len(self._ledgers))
        return ledger

    def _shortlist(self, candidates: Sequence[Backend]) -> list[Ledger]:
        if len(candidates) <= SHORTLIST:
            self._offered_ledgers = [self._ledger(backend) for backend in candidates]
            return self._offered_ledgers
        return [self._ledger(backend) for backend in self._rng.sample(candidates, SHORTLIST)]

    def _holders_among(self, candidates: Sequence[Backend], match: Match) -> list[Ledger]:
        caches: list[Cache] = [c for c, tokens in match.cached.items() if tokens > match.common]
        if match.home:
            caches.append(match.home)
        if caches and not self._offered_set:
            self._offered_set = frozenset(candidates)
        return [self._ledger(c.backend) for c in caches if c.backend in self._offered_set]

    def _familiar(self, match: Match, ledgers: list[Ledger], costs: list[float]) -> Ledger | None:
        home = match.home
        if home is None:
            return None
        for ledger, cost in zip(ledgers, costs, strict=True):
            if ledger.cache is home and cost <= STAY * min(costs) + STAY_SECONDS:
                return ledger
        return None

    def _cheapest(self, ledgers: list[Ledger], costs: list[float]) -> Ledger:
        limit = TIE * min(costs) + TIE_SECONDS
        tied = [ledger for ledger, cost in zip(ledgers, costs, strict=True) if cost <= limit]
        return tied[0] if len(tied) == 1 else min(tied, key=_tie_order)

    def _doubt_idle_backends(self, now: float) -> None:
        self._doubt_at = now + FORGET_AFTER / 4
        for ledger in self._ledgers.values():
            if now - ledger.speeds.sampled_at > FORGET_AFTER and not ledger.backend.in_flight:
                ledger.speeds.doubt(now)


def _tie_order(ledger: Ledger) -> tuple[float, int]:
    return (ledger.backend.load + 1) / ledger.backend.weight, ledger.last_used


def _has_free_slot(backend: Backend) -> bool:
    return backend.load < (backend.info.slots or 0)
