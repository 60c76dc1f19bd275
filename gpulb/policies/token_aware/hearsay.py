"""Where other replicas sent their prompts, kept cheaply until a request here needs to know."""

from collections.abc import Sequence
from itertools import repeat

from gpulb.policies.token_aware.cache import Cache
from gpulb.policies.token_aware.prefixes import PrefixIndex

BLOCKS_PER_LANDMARK = 8  # In a long prompt. So this reaches as far back as the index does.
_TELLING_SHARE = 0.1  # That a smaller part of a prompt is still in use is not worth telling.


def landmarks_of(hashes: Sequence[int], known: int, known_share: float) -> list[int]:
    """The few blocks that stand for a prompt, of which its backend had the first `known`.

    Later prompts mostly part from it at or near its end, or where it parted from earlier ones.
    """
    count = len(hashes)
    steps_back = {0, 1, count // 10, count // 2}
    landmarks = [hashes[~back] for back in sorted(steps_back) if back < count - known]
    if known_share >= _TELLING_SHARE:
        landmarks.append(hashes[known - 1])
    return landmarks


class Hearsay:
    """Hashes are a chain, so a prompt that holds a landmark supplies every block before it."""

    def __init__(self, index: PrefixIndex[Cache]) -> None:
        self._index = index
        self._young: dict[int, tuple[Cache, float]] = {}
        self._old: dict[int, tuple[Cache, float]] = {}

    def note(self, landmarks: Sequence[int], cache: Cache) -> None:
        if len(self._young) * BLOCKS_PER_LANDMARK >= self._index.limit:
            self._old, self._young = self._young, {}
        self._young.update(zip(landmarks, repeat((cache, cache.written))))

    def settle(self, hashes: Sequence[int]) -> None:
        """Move what is known of this prompt's prefixes into the index."""
        found: dict[int, tuple[Cache, float]] = {}  # By the prefix's length in blocks.
        for table in (self._old, self._young):
            if not table.keys().isdisjoint(hashes):
                for block in filter(table.__contains__, hashes):
                    found[hashes.index(block) + 1] = table.pop(block)
        newest: dict[Cache, float] = {}
        for end in sorted(found, reverse=True):
            cache, stamp = found[end]
            if stamp > newest.get(cache, cache.written - cache.reach):
                newest[cache], prefix = stamp, hashes[:end]
                self._index.record(prefix, self._index.match(prefix), cache, stamp)
