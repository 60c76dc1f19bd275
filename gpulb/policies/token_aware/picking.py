"""From prices to a choice, where prices alone would follow noise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from gpulb.policies.token_aware.affinity import Match
from gpulb.policies.token_aware.ledger import Ledger

TIE = 1.03
TIE_SECONDS = 0.01
STAY = 1.2
# On an idle home a request pays this much more again. It falls off quickly with the load.
QUIET_STAY = 2.0
QUIET_STAY_SECONDS = 2.0


@dataclass(slots=True)
class Reason:
    """Why a backend was chosen. It is put into words only if someone asks."""

    prompt_tokens: int
    cached_tokens: int
    prices: Sequence[float]
    chosen: int

    def __str__(self) -> str:
        words = (
            f"{self.cached_tokens:,} of {self.prompt_tokens:,} prompt tokens expected cached; "
            f"priced at {self.prices[self.chosen]:.3f} s"
        )
        others = [price for index, price in enumerate(self.prices) if index != self.chosen]
        return f"{words}, the best other at {min(others):.3f} s" if others else words


def cheapest(ledgers: Sequence[Ledger], prices: Sequence[float]) -> Ledger:
    """Of those that all but tie, the least loaded, and then the one longest without a request."""
    limit = TIE * min(prices) + TIE_SECONDS
    best, least = ledgers[0], math.inf
    for index, price in enumerate(prices):
        if price <= limit:
            ledger = ledgers[index]
            load = (ledger.backend.load + 1) / ledger.backend.weight
            if load < least or (load == least and ledger.last_used < best.last_used):
                best, least = ledger, load
    return best


def familiar(match: Match, ledgers: Sequence[Ledger], prices: Sequence[float]) -> Ledger | None:
    """The request's home, unless that is clearly dearer: its later turns gain by staying too."""
    for index, ledger in enumerate(ledgers):
        if ledger.cache is match.home:
            least, quiet = min(prices), match.pull / (1 + ledger.backend.load**3 / 4)
            limit = STAY * least + quiet * (QUIET_STAY * least + QUIET_STAY_SECONDS)
            return ledger if prices[index] <= limit else None
    return None
