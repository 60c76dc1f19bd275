"""Whether replicas place long prompts at the same moments, and so should take turns."""

import math

_MOMENT = 0.12  # Long enough for one replica to hear of another's prompt.
_LEARNING_RATE = 0.15
WORTH_A_TURN = 0.2  # Seconds. Not every such prompt is on the same backend, and ahead.


class Contention:
    """A fading mean of the longest prefill that others began in a moment when this one did."""

    __slots__ = ("_ends_at", "_is_ours", "_longest", "_mean")

    def __init__(self) -> None:
        self._mean = self._longest = 0.0
        self._ends_at = -math.inf
        self._is_ours = False

    def is_high(self, now: float) -> bool:
        if self._is_ours and now >= self._ends_at:
            self._learn()
        return self._mean > WORTH_A_TURN

    def placed(self, now: float) -> None:
        self._enter_moment(now)
        self._is_ours = True

    def heard(self, prefill_seconds: float, now: float) -> None:
        self._enter_moment(now)
        self._longest = max(self._longest, prefill_seconds)

    def _enter_moment(self, now: float) -> None:
        if now >= self._ends_at:
            if self._is_ours:
                self._learn()
            self._ends_at, self._longest = now + _MOMENT, 0.0

    def _learn(self) -> None:
        self._mean += _LEARNING_RATE * (self._longest - self._mean)
        self._is_ours = False
