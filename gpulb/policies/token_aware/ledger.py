"""One backend's work in flight, as far as a proxy can see it."""

import math
from collections import deque
from dataclasses import dataclass

from gpulb.core.backend import Backend
from gpulb.core.ticket import Attempt, Outcome
from gpulb.policies.token_aware.cache import Cache
from gpulb.policies.token_aware.memory import Memory
from gpulb.policies.token_aware.peers import Peers
from gpulb.policies.token_aware.queueing import Queueing
from gpulb.policies.token_aware.speeds import Speeds

ATTENTION_TOKENS = 32_000  # How deep into a prompt a token costs twice as much as the first.
REQUEST_TOKENS = 300  # What one more request adds to a decode step, besides its context.
LONGEST_OVERRUN = 2.0
STALL_FACTOR = 1.3
STALL_STEPS=15
REACH=1
SATURATED=4.0
_STEPS_TO_FIRST_TOKEN = 1.5
_BATCHED_TOKENS = 4096
_OPAQUE_MEMORY = 0.97
_OPAQUE_PRIOR = 4
_CEILING_MEMORY = 0.98
# These APIs open a stream before the prompt is prefilled, so their first event says nothing.
_EARLY_OPENERS = ("/responses", "/messages")


def prefill_work(prompt_tokens: int, cached: int) -> float:
    """The uncached tokens, each weighed by how much it has to attend to."""
    return (prompt_tokens - cached) * (1 + (prompt_tokens + cached) / (2 * ATTENTION_TOKENS)) + 1


@dataclass(slots=True, eq=False)
class Flight:
    """One attempt's entry in a ledger."""

    ledger: "Ledger"
    work: float
    context: float
    ahead: float  # Prefill work that was before it.
    mark: float  # The ledger's `sent`, with this one included.
    area: float  # The ledger's context over time, when the span being timed began.
    timed: bool  # Whether its times will tell of the engine's speed.
    awaited: bool  # Whether a first token will show the end of its prefill.
    prefilled_at: float | None = None
    known_blocks: int = 0  # Leading blocks that this backend was sent before,
    known_tokens: int = 0
    known_age: float = 0.0  # and how many tokens ago.


class Ledger:
    """Prefill is taken to run first come, first served. First tokens correct the forecast."""

    def __init__(self, backend: Backend, peers: Peers) -> None:
        self.backend = backend
        self.peers = peers
        self.speeds = Speeds(peers.typical)
        self.cache = Cache(backend)
        self.queueing = Queueing()
        self.context = 0.0  # Tokens that its requests hold.
        self.memory = Memory()
        self.room = math.inf
        self.free_at = 0.0  # When all prefill should be done.
        self.due_at = math.inf  # When the next first token should come.
        self.last_used = 0
        self.request_seconds = 0.0
        self._sent = 0.0  # All prefill work ever.
        self._awaited: deque[Flight] = deque()
        self._area = self._area_at = 0.0
        self._opaque_sum = self._opaque_count = 0.0
        self._reading: object = None
        self._freed_at = -math.inf

    @property
    def prefill_seconds(self) -> float:
        return self.speeds.rates.prefill / (self.backend.config.weight or 1)

    @property
    def opaque_factor(self) -> float:
        """How long it takes over a request that gpulb cannot read, beside its peers."""
        excess = self._opaque_sum - self._opaque_count * self.peers.opaque_seconds
        return math.exp(excess / (self._opaque_count + _OPAQUE_PRIOR))

    def open(self, attempt: Attempt, cached: int, now: float) -> Flight:
        request, backend = attempt.request, self.backend
        if backend.telemetry.load is not self._reading:
            self._read_telemetry()
        output = self.peers.expected_output(request)
        work = prefill_work(request.prompt_tokens, cached)
        context = request.prompt_tokens + output / 2 + REQUEST_TOKENS
        self.cache.written += request.prompt_tokens - cached + output
        self._add_context(context, now)
        ahead = self._backlog(now)
        self._sent += work
        self.free_at = max(self.free_at, now) + work * self.prefill_seconds
        slots = backend.info.slots
        timed = backend.has_loaded(request.model) and not (slots and backend.load > slots)
        awaited = request.stream and not request.endpoint.path.endswith(_EARLY_OPENERS)
        flight = Flight(self, work, context, ahead, self._sent, self._area, timed, awaited)
        if awaited:
            if not self._awaited:
                self.due_at = self.free_at
            self._awaited.append(flight)
        return flight

    def first_token(self, attempt: Attempt, flight: Flight, now: float) -> None:
        if not flight.awaited:
            return
        self._add_context(0, now)
        seconds = now - attempt.started_at
        if flight.timed:
            self.queueing.observe(seconds, flight.work, flight.ahead)
            batched = min((self._sent - flight.mark) / 2, _BATCHED_TOKENS)
            work = flight.ahead + flight.work + batched
            if not self.memory.reported and self.queueing.seen:
                self._judge_room(flight, seconds, work, attempt)
            self._observe(seconds, work, _STEPS_TO_FIRST_TOKEN, self.context - flight.context, now)
        flight.prefilled_at, flight.area = now, self._area
        self._prefilled_up_to(flight, now)

    def close(self, attempt: Attempt, flight: Flight, now: float) -> None:
        self._add_context(-flight.context, now)
        self._freed_at = now
        self.room = self.memory.ceiling
        if self.queueing.seen:
            self.room = min(self.room, SATURATED / self.peers.typical.context_cost)
        if attempt.outcome is Outcome.OK and not attempt.held_up:
            self._learn_from(attempt, flight, now)
        if not self.backend.in_flight:
            self.context, self.free_at, self.due_at = 0.0, now, math.inf
            self._awaited.clear()
        elif flight.prefilled_at is None:
            self._withdraw(flight, now)

    def _judge_room(self, flight: Flight, seconds: float, work: float, attempt: Attempt) -> None:
        rates = self.speeds.rates
        step = rates.step * (1 + self.peers.typical.context_cost * self.context)
        step /= self.backend.config.weight or 1
        expected = work * self.prefill_seconds + 2 * step
        held = self.context - sum(other.context for other in self._awaited if other.mark > flight.mark)
        if seconds < STALL_FACTOR * expected + STALL_STEPS * step:
            self.memory.fitted(held)
        elif self._freed_at > attempt.started_at and seconds > (flight.ahead + prefill_work(attempt.request.prompt_tokens, 0)) * self.prefill_seconds * STALL_FACTOR:
            self.memory.stalled(held)
            if self.memory.ceiling < self.cache.reach and REACH:
                self.cache.reach = self.memory.ceiling

    def _learn_from(self, attempt: Attempt, flight: Flight, now: float) -> None:
        request, usage = attempt.request, attempt.usage
        output = usage.output_tokens if usage else attempt.events
        seconds = now - attempt.started_at
        if flight.timed:
            self.request_seconds += (seconds - self.request_seconds) * (
                0.1 if self.request_seconds else 1
            )
        if not request.prompt_bytes or (request.generates and not output):
            self._learn_opaque(seconds, attempt)
            return
        if request.generates:
            self.peers.finished(request.prompt_tokens, output)
        work = max(self._sent - self._backlog(now) - flight.mark, 0.0)
        if flight.prefilled_at is not None:
            seconds, output = now - flight.prefilled_at, output - 1
        elif flight.timed:
            work, output = work + flight.ahead + flight.work, max(output, 1)
        else:
            return
        if output > 0 and seconds > 0:
            self._observe(seconds, work, output, (self._area - flight.area) / seconds, now)

    def _learn_opaque(self, seconds: float, attempt: Attempt) -> None:
        # A queue would multiply the time by the load, and ample room would leave it as it is.
        alone = seconds * (self.backend.config.weight or 1) / math.sqrt(attempt.load_at_start or 1)
        sample = math.log(alone + 0.01)
        self.peers.opaque_finished(sample)
        self._opaque_sum = _OPAQUE_MEMORY * self._opaque_sum + sample
        self._opaque_count = _OPAQUE_MEMORY * self._opaque_count + 1

    def _observe(
        self, seconds: float, work: float, steps: float, context: float, now: float
    ) -> None:
        weight = self.backend.config.weight or 1
        self.speeds.observe(seconds * weight, work, steps, max(context, 0.0), now)

    def _backlog(self, now: float) -> float:
        late = now - self.due_at if now > self.due_at else 0.0
        return max(self.free_at + late - now, 0.0) / self.prefill_seconds

    def _prefilled_up_to(self, flight: Flight, now: float) -> None:
        awaited = self._awaited
        if not awaited or awaited[0].mark > flight.mark:
            return  # It was overtaken, and taken as done then.
        while awaited and awaited[0].mark <= flight.mark:
            awaited.popleft()
        seconds = self.prefill_seconds
        self.free_at = now + (self._sent - flight.mark) * seconds
        self.due_at = now + (awaited[0].mark - flight.mark) * seconds if awaited else math.inf

    def _withdraw(self, flight: Flight, now: float) -> None:
        """It ended with no first token seen, so whatever was left of its prefill is off."""
        seconds = self.prefill_seconds
        left = self.free_at - (self._sent - flight.mark) * seconds - now
        self.free_at -= max(0.0, min(left, flight.work * seconds))
        if flight.awaited and flight in self._awaited:
            was_next = self._awaited[0] is flight
            self._awaited.remove(flight)
            if not self._awaited:
                self.due_at = math.inf
            elif was_next:
                self.due_at = now + self._awaited[0].work * seconds
                self.free_at = self.due_at + (self._sent - self._awaited[0].mark) * seconds

    def _add_context(self, tokens: float, now: float) -> None:
        self._area += self.context * (now - self._area_at)
        self._area_at = now
        self.context += tokens

    def _read_telemetry(self) -> None:
        self._reading = load = self.backend.telemetry.load
        self.memory.read(load, self.context)
        self.room = self.memory.ceiling
        if self.queueing.seen:
            self.room = min(self.room, SATURATED / self.peers.typical.context_cost)
        if load and load.kv_capacity:
            self.cache.sized(load.kv_capacity)
