"""What has happened lately: to backends, and whatever else the daemon logged."""

import logging
import time
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from gpulb.core.backend import Backend, State
from gpulb.core.watcher import FleetWatcher

MOST_EVENTS = 200
LONGEST_TEXT = 500
# Backends are watched, since their events must show at any log level. The demo's agents log too.
_OTHERS_LOGGERS = ("gpulb.app.fleet_log", "gpulb.agent")
_LEVELS = {State.READY: "good", State.DOWN: "error", State.DRAINING: "warning"}


class Event(NamedTuple):
    time: float  # Unix time.
    level: str  # good, info, warning or error.
    text: str


class Events(FleetWatcher, logging.Handler):
    def __init__(self) -> None:
        logging.Handler.__init__(self, logging.INFO)
        self._events: deque[Event] = deque(maxlen=MOST_EVENTS)

    def latest(self) -> list[Event]:
        """Newest first."""
        return list(self._events)[::-1]  # Copied in one step, since other threads may log.

    def recall(self, earlier: Iterable[Event]) -> None:
        self._events = deque(sorted([*earlier, *self._events]), maxlen=MOST_EVENTS)

    def backend_added(self, backend: Backend) -> None:
        self._add("info", f"{backend.name} joined pool {backend.pool}")

    def backend_removed(self, backend: Backend) -> None:
        self._add("info", f"{backend.name} left pool {backend.pool}")

    def state_changed(self, backend: Backend) -> None:
        reason = f": {backend.reason}" if backend.reason else ""
        self._add(_LEVELS.get(backend.state, "info"), f"{backend.name} is {backend.state}{reason}")

    def emit(self, record: logging.LogRecord) -> None:
        if record.name.startswith(_OTHERS_LOGGERS):
            return
        try:
            self._add(record.levelname.lower(), record.getMessage())
        except Exception:  # A handler must never fail the code that logs.
            self.handleError(record)

    def _add(self, level: str, text: str) -> None:
        text = text[:LONGEST_TEXT].encode(errors="replace").decode()  # JSON has no lone surrogates.
        self._events.append(Event(time.time(), level, text))
