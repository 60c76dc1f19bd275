"""Turns running totals into what was used in the last minute."""

from collections import deque
from collections.abc import Hashable, Iterable, Mapping
from operator import sub
from typing import Generic, NamedTuple, TypeVar

from gpulb.admin.recent import is_failure
from gpulb.metrics.traffic import Tally

_Key = TypeVar("_Key", bound=Hashable)


class Use(NamedTuple):
    requests: int = 0
    failed: int = 0
    limited: int = 0  # Refused by a tenant's limit.
    prompt_tokens: int = 0
    output_tokens: int = 0

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.output_tokens


NO_USE = Use()


def total_of(tally: Tally) -> Use:
    requests = failed = limited = 0
    for (_, status, result), number in tally.requests.items():
        requests += number
        failed += number * is_failure(status, result)
        limited += number * (result == "rate_limit_exceeded")
    return Use(requests, failed, limited, tally.prompt_tokens, tally.output_tokens)


def added_up(uses: Iterable[Use]) -> Use:
    return Use._make(map(sum, zip(NO_USE, *uses, strict=True)))


class Meters(Generic[_Key]):
    """Follows a changing set of tallies over their last few readings."""

    def __init__(self, tallies: Mapping[_Key, Tally], steps: int) -> None:
        self._tallies = tallies
        self._steps = steps
        self._readings: dict[_Key, tuple[Tally, deque[Use]]] = {}

    def step(self) -> dict[_Key, Use]:
        """What each has used since the last step."""
        previous, self._readings, news = self._readings, {}, {}
        for key, tally in self._tallies.items():
            known, totals = previous.get(key, (None, None))
            if totals is None or known is not tally:  # It is new, or left and came back.
                totals = deque([NO_USE], maxlen=self._steps + 1)
            totals.append(total_of(tally))
            self._readings[key] = (tally, totals)
            news[key] = _between(totals[-2], totals[-1])
        return news

    def lately(self, key: _Key) -> Use:
        if key not in self._readings:
            return NO_USE
        _, totals = self._readings[key]
        return _between(totals[0], totals[-1])


def _between(earlier: Use, later: Use) -> Use:
    return NO_USE if earlier == later else Use._make(map(sub, later, earlier))
