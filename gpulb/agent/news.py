"""Logging for conditions that are checked every second."""

import logging

log = logging.getLogger("gpulb.agent")


class News:
    """Logs the state of one matter, only when it has changed."""

    def __init__(self) -> None:
        self._latest: str | None = None

    def good(self, message: str) -> None:
        self._tell(logging.INFO, message, message)

    def bad(self, message: str, kind: str | None = None) -> None:
        """Messages of one `kind` count as the same news, however their figures differ."""
        self._tell(logging.WARNING, message, kind or message)

    def over(self, message: str) -> None:
        """Say this only if there was news before."""
        if self._latest is not None:
            log.info("%s", message)
        self._latest = None

    def _tell(self, level: int, message: str, kind: str) -> None:
        if kind != self._latest:
            log.log(level, "%s", message)
        self._latest = kind
