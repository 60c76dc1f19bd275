"""Which backends a pool has, and how many more are on their way."""

from collections.abc import Sequence

from gpulb.core.backend import Backend


def is_up(backend: Backend) -> bool:
    """An ejection lasts seconds, and is no reason to buy a machine."""
    return backend.health.unreachable is None and not backend.telemetry.fault


class Supply:
    """An order stands until any backend comes up, or until `start_timeout` has passed."""

    def __init__(self) -> None:
        self.serving: list[Backend] = []
        self.up_since: dict[Backend, float] = {}
        self.ordered_at: list[float] = []  # One for each backend, oldest first.
        self.overdue = False  # An order ran out, and nothing has come up since.
        self._loading_since: dict[Backend, float] = {}
        self._loading = 0

    @property
    def current(self) -> int:
        """Those that are loading a model are most likely the ones ordered."""
        return len(self.serving) + max(len(self.ordered_at), self._loading)

    def count(self, backends: Sequence[Backend], start_timeout: float, now: float) -> None:
        before = self.up_since
        self.up_since = {b: before.get(b, now) for b in backends if is_up(b)}
        self.serving = [b for b in self.up_since if not b.drains and b.config.weight]
        if arrivals := len(self.up_since.keys() - before.keys()):
            del self.ordered_at[:arrivals]
            self.overdue = False
        while self.ordered_at and now - self.ordered_at[0] > start_timeout:
            del self.ordered_at[0]
            self.overdue = True
        loading = (b for b in backends if b.health.starting and not b.drains)
        self._loading_since = {b: self._loading_since.get(b, now) for b in loading}
        self._loading = sum(now - since <= start_timeout for since in self._loading_since.values())

    def order(self, count: int, now: float) -> None:
        unordered = self.current - len(self.serving) - len(self.ordered_at)
        self.ordered_at += [now] * (unordered + count)

    def cancel(self, ordered_at: float) -> None:
        self.ordered_at = [moment for moment in self.ordered_at if moment != ordered_at]
