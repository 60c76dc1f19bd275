"""A modelled engine's KV memory, shared by running requests and an LRU prefix cache."""

from collections import OrderedDict
from collections.abc import Sequence


class KvCache:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.reserved = 0  # Tokens that running requests hold.
        self._users: dict[int, int] = {}  # Blocks of running requests, and how many use each.
        self._idle: OrderedDict[int, int] = OrderedDict()  # Blocks' sizes, oldest first.
        self._idle_tokens = 0

    def has_room(self, tokens: int) -> bool:
        """A request larger than the whole memory may still run alone."""
        return not self.reserved or self.reserved + tokens <= self.capacity

    def acquire(self, hashes: Sequence[int], tokens: int) -> int:
        """Reserve `tokens` for a request. Return how many of its leading blocks were cached."""
        users, idle = self._users, self._idle
        matched = 0
        for block in hashes:
            if block not in users and block not in idle:
                break
            matched += 1
        for block in hashes:
            users[block] = users.get(block, 0) + 1
            self._idle_tokens -= idle.pop(block, 0)
        self.reserved += tokens
        while idle and self.reserved + self._idle_tokens > self.capacity:
            self._idle_tokens -= idle.popitem(last=False)[1]
        return matched

    def release(
        self, hashes: Sequence[int], ends: Sequence[int], tokens: int, computed: int
    ) -> None:
        """Undo `acquire`. Blocks within the first `computed` tokens stay cached."""
        users = self._users
        self.reserved -= tokens
        for index in range(len(hashes) - 1, -1, -1):  # So that a chain is evicted from its tail.
            block = hashes[index]
            others = users.pop(block) - 1
            if others:
                users[block] = others
            elif ends[index] <= computed:
                self._idle[block] = size = ends[index] - (ends[index - 1] if index else 0)
                self._idle_tokens += size
