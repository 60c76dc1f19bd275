"""How long whole requests take: all there is to learn from a body that gpulb cannot read."""

import math

_MEMORY = 0.97
_PEER_RATE = 0.01
_PRIOR_SAMPLES = 6  # How much evidence it takes to believe half of a difference from the peers.
_JITTER = 0.01  # Seconds.


class TypicalDuration:
    """A mean of logarithms, since one long recording says little of a backend."""

    __slots__ = ("log_seconds", "samples")

    def __init__(self) -> None:
        self.log_seconds = 0.0
        self.samples = 0


class Durations:
    __slots__ = ("_count", "_sum", "_typical")

    def __init__(self, typical: TypicalDuration) -> None:
        self._typical = typical
        self._sum = self._count = 0.0

    @property
    def slowness(self) -> float:
        """Its time per request over its peers', at equal weight."""
        excess = self._sum - self._count * self._typical.log_seconds
        return math.exp(excess / (self._count + _PRIOR_SAMPLES))

    def observe(self, seconds: float, weight: float, load: int) -> None:
        # A queue multiplies the time by the load, and ample room leaves it as it is. Not knowing
        # which this engine has, take the middle: it is stable for both.
        sample = math.log((seconds + _JITTER) * weight / math.sqrt(max(load, 1)))
        typical = self._typical
        typical.samples += 1
        typical.log_seconds += (sample - typical.log_seconds) * max(_PEER_RATE, 1 / typical.samples)
        self._sum = _MEMORY * self._sum + sample
        self._count = _MEMORY * self._count + 1

    def fade(self) -> None:
        self._sum /= 2
        self._count /= 2
