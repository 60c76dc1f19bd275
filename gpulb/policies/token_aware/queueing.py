"""Evidence that an engine makes a prompt wait for those before it."""

from gpulb.policies.token_aware.prefill import Prompt

_SAME_STEP = 0.05  # Seconds. One step's first tokens reach the proxy in any order.
_MEMORY = 0.9
_CLEARLY_LONGER = 1.4
_FEWEST_SAMPLES = 2.5  # Of a fading count: three in a row.


class Queueing:
    """Holding a request is free only if it would have waited inside the engine anyway.

    So this compares the first tokens of prompts that had others ahead with those that had none.
    """

    __slots__ = ("_alone", "_alone_seconds", "_alone_work", "_behind", "_slowdown", "seen")

    def __init__(self) -> None:
        self.seen = False
        self._alone = self._alone_seconds = self._alone_work = 0.0  # Fading sums.
        self._behind = self._slowdown = 0.0

    def observe(self, seconds: float, prompt: Prompt, now: float) -> None:
        if now - prompt.done_at > _SAME_STEP:  # A later prompt finished first: that is no queue.
            self._weigh(0.0)
        elif prompt.ahead <= prompt.work / 4:
            self._alone = _MEMORY * self._alone + 1
            self._alone_seconds = _MEMORY * self._alone_seconds + seconds
            self._alone_work = _MEMORY * self._alone_work + prompt.work
        elif self._alone_seconds > 0:
            # No engine that works in parallel takes longer than this, fixed delay or not.
            parallel = max(prompt.work, self._alone_work / self._alone)
            if prompt.work + prompt.ahead >= 2 * parallel:
                self._weigh(seconds * self._alone_work / (self._alone_seconds * parallel))

    def _weigh(self, slowdown: float) -> None:
        self._behind = _MEMORY * self._behind + 1
        self._slowdown = _MEMORY * self._slowdown + min(slowdown, 2.0)
        enough = self._behind >= _FEWEST_SAMPLES
        self.seen = enough and self._slowdown > _CLEARLY_LONGER * self._behind
