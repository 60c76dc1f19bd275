"""The file that tells scripts which process to signal."""

import contextlib
import os
from pathlib import Path


class PidFile:
    def __init__(self) -> None:
        self._path: Path | None = None

    def write(self, path: Path | None) -> None:
        """Whole or not at all, so that a reader never finds it empty. Raises OSError."""
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = path.with_name(f"{path.name}.{os.getpid()}")
            draft.write_text(f"{os.getpid()}\n")
            draft.replace(path)
        if path != self._path:
            self.remove()
        self._path = path

    def remove(self) -> None:
        """Unless a successor has made it its own."""
        with contextlib.suppress(OSError):
            if self._path and self._path.read_text() == f"{os.getpid()}\n":
                self._path.unlink()
