"""Admission, the queue and tickets: the one place where requests meet backends."""

import heapq
import math
from collections import deque
from collections.abc import Callable, Mapping

from gpulb.core.backend import Backend
from gpulb.core.background import Background
from gpulb.core.config import DEFAULT_POOL, Config
from gpulb.core.fleet import Fleet
from gpulb.core.health import Standing
from gpulb.core.line import Lane, Line
from gpulb.core.policy import Policy
from gpulb.core.refusal import NO_CAPACITY, UNAVAILABLE, UNKNOWN_MODEL, Refusal
from gpulb.core.retry import RetryBudget
from gpulb.core.roster import Roster
from gpulb.core.route import Choice, Offer, Router
from gpulb.core.sharing_policy import SharingPolicy
from gpulb.core.tenants import Accounts
from gpulb.core.ticket import Attempt, Outcome, Ticket

HOUSEKEEPING_INTERVAL = 0.5
LOOKAHEAD = 32  # How many held requests of one lane are passed over in search of one that can go.
SPILL_AFTER = 1.0  # A policy's shorter holds are routine, and no sign that a pool is full.
_SHORTEST_SLEEP = 0.001


class Scheduler:
    """Synchronous, with no I/O and no clock: it is told what happened, and when.

    Its caller calls `tick` at `wake_at`, and hears through `alarm` when that time moves earlier.
    Owners are called only once the state is whole again, so they may call back in.
    """

    def __init__(self, config: Config, policies: Mapping[str, Policy], now: float) -> None:
        self.alarm: Callable[[float], None] = lambda _: None
        self.on_start: Callable[[Attempt], None] | None = None  # It must not call back in.
        self.wake_at = self._housekeeping_at = now + HOUSEKEEPING_INTERVAL
        self.backends = Roster()
        self.router = Router(self.backends, config, policies)
        self.fleet = Fleet(self.backends, self.router, self._dispatch)
        self.accounts = Accounts()
        self.line = Line()
        self.background = Background(self.router, self.line, self._assign, self._refuse)
        self.queued_at_replicas: Mapping[str, int] = {}  # By pool.
        self.tickets: set[Ticket] = set()
        self._retries = RetryBudget()
        self._news: deque[tuple[Ticket, Attempt | Refusal]] = deque()
        self._telling = False
        self.configure(config, policies, now)

    def configure(self, config: Config, policies: Mapping[str, Policy], now: float) -> None:
        """Swap in a config. `policies` holds one for each of `config.policy_names`."""
        self.config = config
        self.router.configure(config, policies)
        self.accounts.configure(config.tenants or ())
        self.fleet.configure(config, now)
        self._dispatch(now)

    def submit(self, ticket: Ticket, now: float) -> None:
        """Its owner hears `assigned` or `refused`, perhaps before this returns."""
        self.tickets.add(ticket)
        self._retries.earn()
        if refusal := self._admit(ticket, now):
            self._refuse(ticket, refusal, now)
        else:
            self._seek_backend(ticket, now)
        if self.background.tickets:
            self._serve_background(now)
        self._tell_owners()

    def first_token(self, attempt: Attempt, now: float) -> None:
        backend = attempt.backend
        attempt.first_token_at = attempt.last_byte_at = now
        backend.health.answered()
        if backend.trial is attempt:
            backend.trial = None
        self._recount(backend)
        attempt.policy.first_token(attempt, now)
        self._dispatch(now)

    def retry(self, ticket: Ticket, outcome: Outcome, now: float, detail: str = "") -> bool:
        """End a failed attempt and seek another backend. If False, the ticket is released."""
        attempt = ticket.attempt
        assert attempt is not None
        self._end_attempt(ticket, attempt, outcome, detail, now)
        failures = (*ticket.failures, attempt)
        again = self.router.has_alternative(ticket) and self._retries.allows(
            failures, len(self.tickets), now
        )
        if again:
            ticket.failures, ticket.attempt = failures, None
            self._seek_backend(ticket, now)
        else:
            self._close(ticket, now)
        self._dispatch(now)
        return again

    def release(self, ticket: Ticket, outcome: Outcome, now: float) -> None:
        """End the request, waiting or running. A second release does nothing."""
        if ticket.released:
            return
        if ticket.attempt is None:
            self.line.remove(ticket)
        else:
            self._end_attempt(ticket, ticket.attempt, outcome, "", now)
        if outcome is Outcome.OK:
            for earlier in ticket.failures:
                if earlier.outcome is Outcome.ERROR:  # So the request was not to blame.
                    self.fleet.blame(earlier, now)
        self._close(ticket, now)
        self._dispatch(now)

    def tick(self, now: float) -> None:
        if now >= self._housekeeping_at:
            self._housekeeping_at = now + HOUSEKEEPING_INTERVAL
            self.fleet.age(now)
            self._evict_from_lost_backends(now)
        for ticket in self.line.advance(now):
            self._end_wait(ticket, now)
        self.wake_at = min(self._housekeeping_at, self.line.next_timer)
        self._dispatch(now)

    @property
    def can_serve(self) -> bool:
        return any(backend.standing is not Standing.OUT for backend in self.backends)

    @property
    def pool_names(self) -> list[str]:
        names = [*self.config.pools, *(backend.pool for backend in self.backends)]
        return list(dict.fromkeys(names)) or [DEFAULT_POOL]

    def _admit(self, ticket: Ticket, now: float) -> Refusal | None:
        request = ticket.request
        request.arrived_at = now
        ticket.route = route = self.router.route(ticket)
        match, account = route.match, self.accounts.get(request.tenant)
        request.model = match and match.model
        names = (match.model, route.key) if match and match.model else (ticket.asked_for,)
        # A stored response is its tenant's own, and a model that is not for it is not its business.
        if match is None or (account and not (account.may_use(*names) or _is_follow_up(ticket))):
            return UNKNOWN_MODEL
        request.prompt_tokens = self.router.estimate_tokens(request)
        if account is None or request.background:
            return None
        request.priority = account.config.priority
        return account.admit(ticket, now)

    def _seek_backend(self, ticket: Ticket, now: float) -> None:
        request, queue = ticket.request, self.config.queue
        if request.background:
            request.hold_until = math.inf
            self.background.add(ticket, now)
            return
        # A hold must never fail a request: not by its wait, nor by filling the queue.
        may_hold = not ticket.failures and 2 * len(self.line) + 1 < queue.max_requests
        request.hold_until = now + queue.max_wait / 2 if may_hold else now
        if not self.line and self._place(ticket, now):
            return
        offer = self.router.shared_offer(ticket.route)
        deadline = now + (self.router.start_timeout(ticket.route) or queue.max_wait)
        if ticket.failures:
            order = -math.inf  # It has had its wait.
        else:
            order = offer[0].policy.queue_order(request) if offer else now
        self.line.add(
            ticket, order, min(request.hold_until, deadline) if may_hold else deadline, deadline
        )
        if not may_hold and len(self.line) > LOOKAHEAD and self._place(ticket, now):
            return
        self._serve_line(now)
        if ticket in self.line and len(self.line) > queue.max_requests:
            self._refuse(self.line.least_deserving(ticket), NO_CAPACITY, now)
        self._wake_by(self.line.next_timer)

    def _end_wait(self, ticket: Ticket, now: float) -> None:
        if self._place(ticket, now):
            return
        start_timeout = self.router.start_timeout(ticket.route)
        deadline = ticket.request.arrived_at + (start_timeout or 0)
        if deadline > now:  # Its pool emptied while it waited.
            self.line.add(ticket, -math.inf, deadline, deadline)
        else:
            self._refuse(ticket, UNAVAILABLE if start_timeout else NO_CAPACITY, now)

    def _dispatch(self, now: float) -> None:
        if self.line.lanes:
            self._serve_line(now)
        if self.background.tickets:
            self._serve_background(now)
        self._tell_owners()

    def _serve_background(self, now: float) -> None:
        while self.background.give_way(now):
            self._serve_line(now)
        self.background.fill(now)
        self._wake_by(self.background.review_at)

    def _serve_line(self, now: float) -> None:
        """Offer waiting requests by priority, then the tenants' fair turn, then policy order."""
        turns = [self._turn(lane, 0) for lane in self.line.lanes]
        heapq.heapify(turns)
        while turns:
            _, lane, passed = heapq.heappop(turns)
            if self.router.shared_offer(lane.route) == ():
                continue
            if not self._place(self.line.lanes[lane][passed][2], now):
                passed += 1
            if passed < min(LOOKAHEAD, len(self.line.lanes.get(lane, ()))):
                heapq.heappush(turns, self._turn(lane, passed))

    def _turn(self, lane: Lane, passed: int) -> tuple[tuple[float, ...], Lane, int]:
        order, serial, _ = self.line.lanes[lane][passed]
        return (-lane.priority, self.accounts.turn_of(lane.account), order, serial), lane, passed

    def _place(self, ticket: Ticket, now: float) -> bool:
        """Assign or refuse the ticket. Return False if it has to wait."""
        offer, request = self.router.offer(ticket), ticket.request
        if offer is None:
            if self.router.start_timeout(ticket.route):
                return False
            self._refuse(ticket, UNAVAILABLE if ticket.route.match else UNKNOWN_MODEL, now)
            return True
        for policy, candidates, spill_depth in _in_order_of_asking(offer):
            if spill_depth > offer[0].spill_depth and now < request.arrived_at + SPILL_AFTER:
                break
            backend = policy.choose(request, candidates, now)
            if backend is None and now >= request.hold_until:
                backend = min(candidates, key=lambda b: (b.load + 1) / b.weight)
            if backend is not None:
                self._assign(ticket, backend, policy, now, len(candidates))
                return True
            self._wake_by(max(policy.ask_again_at(now), now + _SHORTEST_SLEEP))
            if isinstance(policy, SharingPolicy) and policy.awaits_turn(request, candidates, now):
                break  # Or a pool under another policy would get every request.
        return False

    def _assign(
        self, ticket: Ticket, backend: Backend, policy: Policy, now: float, among: int = 1
    ) -> None:
        self.line.remove(ticket)
        ticket.attempt = attempt = Attempt(
            ticket.request, backend, policy, now, backend.load + 1, among
        )
        backend.tickets[ticket] = None
        if backend.health.on_trial:
            backend.trial = attempt
        if ticket.account and not ticket.failures:
            self.accounts.charge(ticket.account, ticket.request)
        self._recount(backend)
        policy.started(attempt, now)
        if self.on_start:
            self.on_start(attempt)
        self._news.append((ticket, attempt))

    def _end_attempt(
        self, ticket: Ticket, attempt: Attempt, outcome: Outcome, detail: str, now: float
    ) -> None:
        backend = attempt.backend
        attempt.outcome = outcome
        del backend.tickets[ticket]
        if backend.trial is attempt:
            backend.trial = None
        if attempt.usage and not ticket.failures:
            self.router.correct_estimates(ticket.request, attempt.usage.prompt_tokens)
        self.fleet.attempt_ended(attempt, detail, now)
        self._recount(backend)
        attempt.policy.ended(attempt, now)

    def _refuse(self, ticket: Ticket, refusal: Refusal, now: float) -> None:
        self.line.remove(ticket)
        if ticket.attempt:
            self._end_attempt(ticket, ticket.attempt, Outcome.CANCELLED, "", now)
        self._close(ticket, now)
        self._news.append((ticket, refusal))

    def _close(self, ticket: Ticket, now: float) -> None:
        ticket.released = True
        self.tickets.remove(ticket)
        if ticket in self.background.tickets:
            self.background.remove(ticket)
        if ticket.account:
            ticket.account.settle(ticket, now)

    def _evict_from_lost_backends(self, now: float) -> None:
        out = [backend for backend in self.backends if backend.standing is Standing.OUT]
        for ticket in [ticket for backend in out for ticket in backend.tickets]:
            attempt = None if ticket.released else ticket.attempt
            lost = attempt and self.fleet.is_lost_to(attempt, now)
            if lost and self.router.has_alternative(ticket):
                ticket.owner.evicted()

    def _recount(self, backend: Backend) -> None:
        if backend.refresh():
            self.router.eligibility_changed()

    def _wake_by(self, moment: float) -> None:
        if moment < self.wake_at:
            self.wake_at = moment
            self.alarm(moment)

    def _tell_owners(self) -> None:
        if self._telling:
            return
        self._telling = True
        try:
            while self._news:
                ticket, news = self._news.popleft()
                if isinstance(news, Refusal):
                    ticket.owner.refused(news)
                elif not ticket.released:
                    ticket.owner.assigned(news)
        finally:
            self._telling = False


def _is_follow_up(ticket: Ticket) -> bool:
    is_stored = ticket.request.endpoint.path.startswith("/v1/responses/{id}")
    return is_stored and ticket.asked_for is None


def _in_order_of_asking(offer: Offer) -> Offer:
    """Among pools that serve one model under different policies, the least busy goes first."""
    return offer if len(offer) < 2 else tuple(sorted(offer, key=_depth_and_busyness))


def _depth_and_busyness(choice: Choice) -> tuple[int, float]:
    load = sum(backend.load for backend in choice.candidates)
    return choice.spill_depth, load / sum(backend.weight for backend in choice.candidates)
