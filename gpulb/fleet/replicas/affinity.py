"""Tells where prompts and stored responses went, so that any replica can route the next turn."""

import math
from collections import deque

from gpulb.core.backend import Backend
from gpulb.core.request import Request
from gpulb.core.scheduler import Scheduler
from gpulb.core.ticket import Attempt
from gpulb.fleet.replicas.update import Update

MOST_PER_UPDATE = 1024
# Every replica pays for each prompt that it hears of, and a short one has little cache to lose.
SHORT_PROMPT_TOKENS = 512
SHORT_PROMPTS_PER_SECOND = 100
PLACING_FOR = 30.0  # Bursts often come after a lull.


class SharedAffinity:
    """It passes on keyed hashes, never text."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._started: deque[Attempt] = deque(maxlen=MOST_PER_UPDATE)
        self._stored: deque[tuple[int, str]] = deque(maxlen=MOST_PER_UPDATE)
        self._placed_at = self._told_at = -math.inf
        self._short_allowance = 0.0
        self._is_hearing = False
        scheduler.on_start = self._started.append
        scheduler.router.on_stored = self._note_stored

    def close(self) -> None:
        self._scheduler.on_start = self._scheduler.router.on_stored = None

    def tell(self, update: Update, now: float) -> None:
        earned = (now - self._told_at) * SHORT_PROMPTS_PER_SECOND
        allowance = min(self._short_allowance + earned, SHORT_PROMPTS_PER_SECOND)
        for attempt in self._started:
            request = attempt.request
            if request.prompt_tokens < SHORT_PROMPT_TOKENS:
                if allowance < 1 or not (request.prompt_tokens and request.prompt_bytes):
                    continue
                allowance -= 1
            sizes = request.prompt_bytes, request.prompt_tokens
            blocks = list(request.prefix_hashes), list(request.prefix_ends)
            update.prompts.append((attempt.backend.url, *sizes, *blocks, request.cache_key))
        if self._started:
            self._placed_at = now
        update.is_placing = now - self._placed_at < PLACING_FOR
        update.responses = list(self._stored)
        self._started.clear()
        self._stored.clear()
        self._short_allowance, self._told_at = allowance, now

    def hear(self, update: Update, now: float) -> None:
        backends, router = self._scheduler.backends, self._scheduler.router
        for url, size, tokens, hashes, ends, cache_key in update.prompts:
            if backend := backends.at(url):
                request = Request(
                    prompt_bytes=size,
                    prompt_tokens=tokens,
                    prefix_hashes=hashes,
                    prefix_ends=ends,
                    cache_key=cache_key,
                )
                router.policy_of(backend).started_elsewhere(request, backend, now)
        self._is_hearing = True
        for response, url in update.responses:
            if backend := backends.at(url):
                router.remember_response(response, backend)
        self._is_hearing = False

    def _note_stored(self, response: int, backend: Backend) -> None:
        if not self._is_hearing:
            self._stored.append((response, backend.url))
