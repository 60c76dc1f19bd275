"""From prices to a choice, where prices alone would follow noise."""

from collections.abc import Sequence

from gpulb.policies.token_aware.affinity import Match
from gpulb.policies.token_aware.ledger import Ledger

TIE = 1.03
TIE_SECONDS = 0.003
STAY = 1.2
STAY_SECONDS = 2.0  # On an idle backend. It falls off quickly with the load.


def cheapest(ledgers: Sequence[Ledger], prices: Sequence[float]) -> Ledger:
    """Of those that all but tie, the least loaded, and then the one longest without a request."""
    limit = TIE * min(prices) + TIE_SECONDS
    tied = [ledger for ledger, price in zip(ledgers, prices, strict=True) if price <= limit]
    return tied[0] if len(tied) == 1 else min(tied, key=_tie_order)


def familiar(match: Match, ledgers: Sequence[Ledger], prices: Sequence[float]) -> Ledger | None:
    """The request's home, unless that is clearly dearer: its later turns gain by staying too."""
    for ledger, price in zip(ledgers, prices, strict=True):
        if ledger.cache is match.home:
            slack = match.pull * STAY_SECONDS / (1 + ledger.backend.load) ** 2
            return ledger if price <= STAY * min(prices) + slack else None
    return None


def _tie_order(ledger: Ledger) -> tuple[float, int]:
    return (ledger.backend.load + 1) / ledger.backend.weight, ledger.last_turn
