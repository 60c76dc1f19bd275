"""Work that runs only in the room that live requests leave."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from gpulb.core.backend import Backend
from gpulb.core.line import Line
from gpulb.core.policy import Policy
from gpulb.core.refusal import Refusal
from gpulb.core.route import Router
from gpulb.core.ticket import Ticket


class Backlog(NamedTuple):
    """Job work that has not ended. Tokens are estimates."""

    requests: int = 0
    prompt_tokens: int = 0
    output_tokens: int = 0


class Background:
    """Holds the tickets whose request has `background` set, from submission to release.

    `assign` starts a waiting ticket. `dismiss` releases a waiting or running one, and its
    owner hears `refused`.
    """

    def __init__(
        self,
        router: Router,
        live: Line,
        assign: Callable[[Ticket, Backend, Policy, float], None],
        dismiss: Callable[[Ticket, Refusal, float], None],
    ) -> None:
        self.tickets: dict[Ticket, None] = {}
        self.backlog: Mapping[str, Backlog] = {}  # By pool. The job runner keeps it current.
        self._router = router
        self._live = live
        self._assign = assign
        self._dismiss = dismiss

    def add(self, ticket: Ticket, now: float) -> None:
        """It needs a backend: it is new, or its last attempt failed."""
        self.tickets[ticket] = None

    def remove(self, ticket: Ticket) -> None:
        del self.tickets[ticket]

    def give_way(self, now: float) -> bool:
        """Called after each event, once live requests had their turn. True if any was dismissed."""
        return False

    def fill(self, now: float) -> None:
        """Called after `give_way`, to start what there is room for."""
