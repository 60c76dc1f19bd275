"""How the layers above hear of what happens below."""

from dataclasses import dataclass

from gpulb.core.backend import Backend
from gpulb.core.request import Request, Usage
from gpulb.core.ticket import Attempt


class FleetWatcher:
    """Called in the middle of a change, so it must not call back into the Scheduler."""

    def backend_added(self, backend: Backend) -> None:
        """It joined the fleet."""

    def backend_removed(self, backend: Backend) -> None:
        """It left the fleet, and may still be finishing requests."""

    def state_changed(self, backend: Backend) -> None:
        """Its `state` or `reason` is new."""


@dataclass(slots=True)
class Finished:
    """All that is recorded of a request once it has ended. It holds no prompt and no secret."""

    id: str
    route: str  # The allowlist's pattern, or "other".
    status: int  # 499 if the client left before any reply.
    result: str  # An Outcome, or the code of gpulb's own error.
    client: str
    started_at: float
    ended_at: float
    request: Request | None = None
    attempts: tuple[Attempt, ...] = ()
    usage: Usage | None = None
