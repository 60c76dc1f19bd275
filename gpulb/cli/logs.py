"""Plain log lines on stderr."""

import logging
import os


class _OneLine(logging.Formatter):
    """Escapes control characters, so that no outside text can forge a line or drive a terminal."""

    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802
        line = super().formatMessage(record)
        if line.isprintable():
            return line
        return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in line)


def start_logging() -> None:
    stamp = "" if "JOURNAL_STREAM" in os.environ else "%(asctime)s "  # journald adds its own.
    handler = logging.StreamHandler()
    handler.setFormatter(_OneLine(f"{stamp}%(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    logging.raiseExceptions = False  # A full disk is no reason for a second error.
