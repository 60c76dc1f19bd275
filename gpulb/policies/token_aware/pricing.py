"""What a request would cost on a backend: the seconds of delay that it suffers and causes."""

from collections.abc import Sequence

from gpulb.policies.token_aware.affinity import Match
from gpulb.policies.token_aware.ledger import (
    LONGEST_OVERRUN,
    REQUEST_TOKENS,
    Ledger,
    prefill_work,
)

PREFILL_WEIGHT = 3.0  # It delays this request and those that come next, and it evicts cache.
DECODE_WEIGHT = 0.03  # A second spread over a reply hurts less than one before its first token.
STALL_WEIGHT = 0.25
CROWD_WEIGHT = 0.25
MODEL_LOAD_SECONDS = 10.0
NEARLY_FULL = 0.7
FULL_SECONDS = 1.5
FULL_MULT=1.5
OVERRUN_WEIGHT = 2.0
WAIT_WEIGHT=1
UNWAIT=.3


def prices(match: Match, ledgers: Sequence[Ledger], now: float) -> list[float]:
    request, peers = match.request, ledgers[0].peers
    prompt, cached, common = request.prompt_tokens, match.cached, match.common
    output = peers.expected_output(request)
    context = prompt + output / 2 + REQUEST_TOKENS
    context_cost = peers.typical.context_cost
    cold_work = prefill_work(prompt, common)
    result = []
    for ledger in ledgers:
        backend, rates = ledger.backend, ledger.speeds.rates
        others, held = backend.load, ledger.context + context
        price = ledger.free_at - now if ledger.free_at > now else 0.0
        if now > ledger.due_at:
            price = ledger.free_at - ledger.due_at
            price += min(OVERRUN_WEIGHT * (now - ledger.due_at), LONGEST_OVERRUN)
        if others > backend.in_flight:
            held += (others - backend.in_flight) * (peers.prompt_tokens + REQUEST_TOKENS)
        tokens = cached.get(ledger.cache, 0)
        work = prefill_work(prompt, tokens) if tokens > common else cold_work
        prefill = rates.prefill * work * (PREFILL_WEIGHT + STALL_WEIGHT * others)
        decode = DECODE_WEIGHT * (1 + context_cost * held) + CROWD_WEIGHT * context_cost * context * others
        price = (WAIT_WEIGHT if request.stream else UNWAIT) * price + (prefill + rates.step * output * decode) / backend.weight
        if held > NEARLY_FULL * ledger.room:
            price += (FULL_SECONDS + FULL_MULT * price) * (held / ledger.room - NEARLY_FULL)
        info = backend.info
        if info.slots and others >= info.slots:
            each = ledger.request_seconds or price
            price += each * (others + 1 - info.slots) / info.slots
        if info.loaded is not None and not backend.has_loaded(request.model):
            price = 2 * price + MODEL_LOAD_SECONDS
        result.append(price)
    return result


def opaque_prices(ledgers: Sequence[Ledger]) -> list[float]:
    """For a body that gpulb cannot read: least connections, weighted by time per request."""
    return [
        (ledger.backend.load + 1) * ledger.opaque_factor / ledger.backend.weight
        for ledger in ledgers
    ]
