"""What a request's prompt says about where it belongs."""

import math
from dataclasses import dataclass
from typing import Generic, TypeVar

from gpulb.core.request import Request
from gpulb.policies.token_aware.cache import Cache
from gpulb.policies.token_aware.prefixes import MOST_HOLDERS, PrefixIndex, Run

MOST_LANDMARKS = 32_768  # Of each kind, in each of two generations.
_SHORTEST_REPEAT = 256  # Bytes. Sending "hi" again is no reason to stay.
_HEAT_WINDOW = 4  # Heat is a count among about this many openings for each backend.
_USES_PER_COPY = 2

Value = TypeVar("Value")


class _Recent(Generic[Value]):
    """A mapping that forgets what has not been set for a long time."""

    def __init__(self) -> None:
        self._young: dict[int, Value] = {}
        self._old: dict[int, Value] = {}

    def get(self, key: int) -> Value | None:
        return self._young.get(key) or self._old.get(key)

    def put(self, key: int, value: Value) -> None:
        if len(self._young) >= MOST_LANDMARKS:
            self._old, self._young = self._young, {}
        self._young[key] = value


class Openings:
    """Counts the requests that continue no conversation, in one group of backends."""

    __slots__ = ("count",)

    def __init__(self) -> None:
        self.count = 0


@dataclass(slots=True)
class Match:
    request: Request
    runs: list[Run[Cache]]
    cached: dict[Cache, int]  # Tokens that each engine is believed to hold.
    home: Cache | None = None  # Where its conversation has been so far.
    continues: bool = False
    heat: float = 0.0  # How many recent requests branched off where this one does.
    common: int = 0  # Tokens of a prefix so popular that every backend may as well have it.


class Affinity:
    """Tells a conversation, which should stay put, from a popular prefix, which should spread.

    A conversation's next turn holds all of an earlier prompt. Requests that only share a system
    prompt or a document branch off at one point, again and again.
    """

    def __init__(self) -> None:
        self.index: PrefixIndex[Cache] = PrefixIndex()
        self._homes: _Recent[Cache] = _Recent()  # By a prompt's last hash, or by cache key.
        self._forks: _Recent[tuple[float, int]] = _Recent()  # Heat, and the count at that time.

    def match(self, request: Request, openings: Openings, backends: int) -> Match:
        runs = self.index.match(request.prefix_hashes)
        match = Match(request, runs, {})
        if runs:
            self._find_cached(match)
            self._classify(match, openings, backends)
        if match.home is None and request.cache_key is not None:
            match.home = self._homes.get(request.cache_key)
        return match

    def record(self, match: Match, cache: Cache, openings: Openings) -> None:
        request, hashes = match.request, match.request.prefix_hashes
        if hashes:
            self.index.record(hashes, match.runs, cache, cache.written)
            self._homes.put(hashes[-1], cache)
        if request.cache_key is not None:
            self._homes.put(request.cache_key, cache)
        if not match.continues:
            openings.count += 1
            if match.runs:
                self._forks.put(hashes[match.runs[-1][0] - 1], (match.heat, openings.count))

    def _find_cached(self, match: Match) -> None:
        request, cached = match.request, match.cached
        for end, holders in match.runs:
            tokens = tokens_within(request, end)
            for cache, stamp in holders.items():
                if cache.written - stamp < cache.reach:
                    cached[cache] = tokens

    def _classify(self, match: Match, openings: Openings, backends: int) -> None:
        request, (end, holders) = match.request, match.runs[-1]
        last = request.prefix_hashes[end - 1]
        home = self._homes.get(last)
        repeats = end == len(request.prefix_hashes)
        if repeats and request.prompt_bytes < _SHORTEST_REPEAT:
            match.common = request.prompt_tokens
            return
        if home in match.cached:
            match.home = home
            # One prompt sent again and again is a burst only if the copies overlap in time.
            if not repeats or home.backend.load < _USES_PER_COPY:
                match.continues = True
                return
        window = _HEAT_WINDOW * backends
        heat, counted = self._forks.get(last) or (1.0, openings.count)
        match.heat = heat = 1 + heat * math.exp(-abs(openings.count - counted) / window)
        share = heat / (1 - window * math.expm1(-openings.count / window))
        copies = len(holders)
        if heat > _USES_PER_COPY * copies and share * backends >= copies + 0.5:
            match.common, match.home = tokens_within(request, end), None
        elif copies >= MOST_HOLDERS:
            match.common = tokens_within(request, end)


def tokens_within(request: Request, blocks: int) -> int:
    return request.prompt_tokens * request.prefix_ends[blocks - 1] // request.prompt_bytes
