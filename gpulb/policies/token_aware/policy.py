import random
from collections.abc import Sequence

from gpulb.core.backend import Backend
from gpulb.core.policy import Policy
from gpulb.core.request import Request


class TokenAware(Policy):
    """The backend with the fewest prompt tokens in flight per unit of weight."""

    def __init__(self, rng: random.Random | None = None) -> None:
        self._rng = rng or random.Random()

    def choose(self, request: Request, candidates: Sequence[Backend], now: float) -> Backend | None:
        def work(backend: Backend) -> tuple[float, float]:
            tokens = sum(ticket.request.prompt_tokens + 1 for ticket in backend.tickets)
            return (tokens + request.prompt_tokens + 1) / backend.weight, self._rng.random()

        return min(candidates, key=work)
