"""A forecast of one engine's prefill queue, which first tokens correct."""

import math
from collections import deque
from dataclasses import dataclass

ATTENTION_TOKENS = 32_000  # How deep into a prompt a token costs twice as much as the first.
BATCHED_TOKENS = 4096  # Of later prompts, which may share a prompt's last step.


def prefill_work(prompt_tokens: int, cached: int) -> float:
    """The uncached tokens, each weighed by how much it has to attend to."""
    return (prompt_tokens - cached) * (1 + (prompt_tokens + cached) / (2 * ATTENTION_TOKENS)) + 1


@dataclass(slots=True, eq=False)
class Prompt:
    work: float
    context: float  # The tokens that its request holds while it runs.
    ahead: float = 0.0  # The work that was before it when it was sent.
    mark: float = 0.0  # All work sent to the engine, up to and including this.
    done_at: float = math.inf  # When its own first token, or that of a later prompt, came.
    is_told: bool = False  # Other replicas await its first token too.


class PrefillQueue:
    """First come, first served. An unstreamed prompt is taken as done when its time is up."""

    __slots__ = ("_awaited", "due_at", "free_at", "sent")

    def __init__(self) -> None:
        self.sent = 0.0
        self.free_at = -math.inf  # When all prefill should be done.
        self.due_at = math.inf  # When the next first token should come.
        self._awaited: deque[Prompt] = deque()

    @property
    def told(self) -> int:
        return sum(prompt.is_told for prompt in self._awaited)

    def backlog(self, token_seconds: float, now: float) -> float:
        """The work not yet done. While a first token is overdue, the queue stands still."""
        seconds = self.free_at - (now if now < self.due_at else self.due_at)
        return seconds / token_seconds if seconds > 0 else 0.0

    def behind(self, prompt: Prompt) -> list[Prompt]:
        return [other for other in self._awaited if other.mark > prompt.mark]

    def add(self, prompt: Prompt, streamed: bool, token_seconds: float, now: float) -> None:
        start = now if now < self.due_at else self.due_at
        if self.free_at > start:
            prompt.ahead, start = (self.free_at - start) / token_seconds, self.free_at
        prompt.mark = self.sent = self.sent + prompt.work
        self.free_at = start + prompt.work * token_seconds
        if streamed:
            if not self._awaited:
                self.due_at = self.free_at
            self._awaited.append(prompt)

    def done(self, prompt: Prompt, token_seconds: float, now: float) -> None:
        """Those before it count as done too, so that one hung request blocks nothing."""
        awaited = self._awaited
        if not awaited or awaited[0].mark > prompt.mark:
            return
        while awaited and awaited[0].mark <= prompt.mark:
            awaited.popleft().done_at = now
        self.free_at = now + (self.sent - prompt.mark) * token_seconds
        next_work = awaited[0].mark - prompt.mark if awaited else math.inf
        self.due_at = now + next_work * token_seconds

    def withdraw(self, prompt: Prompt, token_seconds: float, now: float) -> None:
        """Its request ended with no first token seen."""
        awaited = self._awaited
        if awaited and awaited[0] is prompt:
            self.done(prompt, token_seconds, now)
            return
        if awaited and prompt.mark > awaited[0].mark and prompt in awaited:
            awaited.remove(prompt)
        left = self.free_at - (self.sent - prompt.mark) * token_seconds - min(now, self.due_at)
        if left > 0:
            self.free_at -= min(left, prompt.work * token_seconds)

    def clear(self) -> None:
        self.free_at, self.due_at = -math.inf, math.inf
        self._awaited.clear()
