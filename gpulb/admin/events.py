"""What has happened lately: to backends, and whatever else the daemon logged."""

import logging
import time
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from gpulb.admin.words import listed
from gpulb.core.backend import Backend, State
from gpulb.core.watcher import FleetWatcher
from gpulb.wire.jsonbody import Json

MOST_EVENTS = 200
LONGEST_TEXT = 500
BURST_SECONDS = 5.0
# Backends are watched, since their events must show at any log level. The demo's agents log too.
_IGNORED_LOGGERS = ("gpulb.app.fleet_log", "gpulb.agent")
_LEVELS = {State.READY: "good", State.DOWN: "error", State.DRAINING: "warning"}


class _Event(NamedTuple):
    time: float  # Unix time.
    level: str  # "good", or the name of a log level.
    words: str
    backends: dict[str, None]  # Whom the words are about, if anyone. An ordered set.

    @property
    def text(self) -> str:
        names = list(self.backends)
        if len(names) > 1 and self.words.startswith("is "):
            return f"{listed(names)} are {self.words.removeprefix('is ')}"
        return f"{listed(names)} {self.words}" if names else self.words


class Events(FleetWatcher, logging.Handler):
    """Other threads may log, so the events are copied, in one step, before any loop over them."""

    def __init__(self) -> None:
        logging.Handler.__init__(self, logging.INFO)
        self._events: deque[_Event] = deque(maxlen=MOST_EVENTS)  # Newest first.

    def latest(self) -> list[Json]:
        return [{"time": it.time, "level": it.level, "text": it.text} for it in list(self._events)]

    def recall(self, earlier: Iterable[Json]) -> None:
        """Put a predecessor's `latest` behind our own."""
        recalled = [_Event(it["time"], it["level"], it["text"], {}) for it in earlier]
        self._events.extend(recalled[: MOST_EVENTS - len(self._events)])

    def backend_added(self, backend: Backend) -> None:
        self._tell_of(backend, "info", f"joined pool {backend.pool}")

    def backend_removed(self, backend: Backend) -> None:
        self._tell_of(backend, "info", f"left pool {backend.pool}")

    def state_changed(self, backend: Backend) -> None:
        reason = f": {backend.reason}" if backend.reason else ""
        self._tell_of(backend, _LEVELS.get(backend.state, "info"), f"is {backend.state}{reason}")

    def emit(self, record: logging.LogRecord) -> None:
        if record.name.startswith(_IGNORED_LOGGERS):
            return
        try:
            self._add(record.levelname.lower(), record.getMessage(), {})
        except Exception:  # A handler must never fail the code that logs.
            self.handleError(record)

    def _tell_of(self, backend: Backend, level: str, words: str) -> None:
        """What befalls many at once is one event, unless that would reorder a backend's own."""
        since = time.time() - BURST_SECONDS
        for event in list(self._events):
            if event.time < since or backend.name in event.backends:
                break
            if event.words == words:
                event.backends[backend.name] = None
                return
        self._add(level, words, {backend.name: None})

    def _add(self, level: str, words: str, backends: dict[str, None]) -> None:
        words = words[:LONGEST_TEXT].encode(errors="replace").decode()  # No lone surrogates.
        self._events.appendleft(_Event(time.time(), level, words, backends))
