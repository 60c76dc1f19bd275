"""What a request would cost on a backend: the seconds of delay that it suffers and causes."""

from collections.abc import Sequence

from gpulb.policies.token_aware.affinity import Match
from gpulb.policies.token_aware.ledger import REQUEST_TOKENS, Ledger
from gpulb.policies.token_aware.prefill import prefill_work

# Each weight is what a second of some delay counts for, beside one before a first token.
PREFILL_WEIGHT = 7.0  # It delays this request and those that come next, and it evicts cache.
STALL_WEIGHT = 0.3  # Every other reply stands still during a prefill.
CROWD_WEIGHT = 0.4  # Every other reply's steps lengthen by this one's context.
DECODE_WEIGHT = 0.02  # Its own steps.
UNSTREAMED_WAIT_WEIGHT = 0.4  # Nobody is watching for that first token.
SLOT_WEIGHT = 3.0  # A wait for a slot holds up those behind it too.
OVERRUN_WEIGHT = 2.0  # A first token that is late is likely to be later still.
LONGEST_OVERRUN = 2.0

ROOMY = 0.55  # Up to this share of its room, a backend's price is not marked up.
FULL_MARKUP = 3.0
FULL_SECONDS = 1.0
MODEL_LOAD_SECONDS = 10.0


def prices(match: Match, ledgers: Sequence[Ledger], now: float) -> list[float]:
    """The innermost loop of every decision, which is why it calls so little."""
    request, peers = match.request, ledgers[0].peers
    prompt, cached, common = request.prompt_tokens, match.cached, match.common
    output = peers.expected_output(request)
    context = prompt + output / 2 + REQUEST_TOKENS
    own_steps = DECODE_WEIGHT * output
    context_cost = peers.rates.context_cost
    crowding = CROWD_WEIGHT * output * context_cost * context
    wait_weight = 1.0 if request.stream else UNSTREAMED_WAIT_WEIGHT
    cold_work = prefill_work(prompt, common)
    result = []
    for ledger in ledgers:
        backend, rates, queue = ledger.backend, ledger.speeds.rates, ledger.prefill
        others = backend.load
        held = context + (ledger.all_context if others > backend.in_flight else ledger.context)
        tokens = cached.get(ledger.cache, 0)
        work = prefill_work(prompt, tokens) if tokens > common else cold_work
        prefill = rates.prefill * work * (PREFILL_WEIGHT + STALL_WEIGHT * others)
        decode = rates.step * (own_steps * (1 + context_cost * held) + crowding * others)
        price = (prefill + decode) / backend.weight
        if now > queue.due_at:
            overrun = min(OVERRUN_WEIGHT * (now - queue.due_at), LONGEST_OVERRUN)
            price += wait_weight * (queue.free_at - queue.due_at + overrun)
        elif now < queue.free_at:
            price += wait_weight * (queue.free_at - now)
        if held > ROOMY * ledger.room:
            price += (FULL_MARKUP * price + FULL_SECONDS) * (held / ledger.room - ROOMY)
        if backend.info.slots or ledger.memory.most_requests or backend.info.loaded is not None:
            price += _wait_to_start(ledger, request.model, price)
        result.append(price)
    return result


def opaque_prices(ledgers: Sequence[Ledger], model: str | None) -> list[float]:
    """For a body that gpulb cannot read: least connections, weighted by time per request."""
    return [
        (ledger.backend.load + 1) * ledger.durations.slowness / ledger.backend.weight
        + (0 if ledger.backend.has_loaded(model) else MODEL_LOAD_SECONDS)
        for ledger in ledgers
    ]


def _wait_to_start(ledger: Ledger, model: str | None, price: float) -> float:
    backend, wait = ledger.backend, 0.0
    slots = backend.info.slots or ledger.memory.most_requests
    if slots and backend.load >= slots:
        wait = SLOT_WEIGHT * max(ledger.request_seconds, price) * (backend.load + 1 - slots) / slots
    return wait if backend.has_loaded(model) else wait + price + MODEL_LOAD_SECONDS
