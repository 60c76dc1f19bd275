"""Late binding: when a request is better off waiting in the proxy than inside an engine."""

from gpulb.core.request import Request
from gpulb.policies.token_aware.ledger import LONGEST_OVERRUN, Ledger

LEAD_SECONDS = 0.1  # Send the next prompt this long before the engine needs it.
LEAD_STEPS = 2
FULL = 1
BETA = 2
BCAP=.3
_SHORTEST_SLOT_USE = 0.25  # Seconds. For quicker requests, refilling a slot late costs too much.
_RECHECK_SECONDS = 0.25


def opens_at(ledger: Ledger, request: Request, now: float) -> float:
    """When the backend should be ready for another prompt. `now` if it is, or may be."""
    backend = ledger.backend
    if slots := backend.info.slots:
        full = backend.in_flight >= slots and ledger.request_seconds >= _SHORTEST_SLOT_USE
        return now + _RECHECK_SECONDS if full else now
    ceiling = ledger.room
    if ledger.speeds.own is None:
        return now
    need = min(BETA * request.prompt_tokens, request.prompt_tokens + BCAP * ceiling)
    if backend.in_flight and ledger.context + need > FULL * ceiling:
        return now + _RECHECK_SECONDS
    if not ledger.queueing.seen:
        return now
    step = ledger.speeds.rates.step / backend.weight
    step *= 1 + ledger.peers.typical.context_cost * ledger.context
    lead = max(LEAD_SECONDS, LEAD_STEPS * step)
    late = now - ledger.due_at
    if late > 0:
        stuck = ledger.free_at - ledger.due_at + late > 2 * lead and late < LONGEST_OVERRUN
        return now + _RECHECK_SECONDS if stuck else now
    return max(now, ledger.free_at - lead)
