"""What happens to the demo's fleet, over and over: a GPU fails, and a spot node is reclaimed."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import NamedTuple

from gpulb.demo.node import Node

SECONDS = 40.0  # One round, at full length.
_OFF_THE_BUS = 79
_REMEMBERED_EVENTS = 5


class Event(NamedTuple):
    at: float  # Seconds since the story began.
    text: str


class Story:
    def __init__(self, failing: Node, spot: Node, boot: Callable[[Node], Awaitable[None]]) -> None:
        self.events: deque[Event] = deque(maxlen=_REMEMBERED_EVENTS)
        self.faults = 0
        self.notices = 0
        self.began_at = monotonic()
        self._failing = failing
        self._spot = spot
        self._boot = boot

    async def run(self, seconds: float = SECONDS) -> None:
        """Play a round every `seconds`."""

        async def pause(share: float) -> None:
            await asyncio.sleep(share * seconds)

        while True:
            await pause(0.15)
            await self._fail_gpu()
            await pause(0.2)
            self._give_notice(0.2 * seconds)
            await pause(0.2)
            await self._reclaim()
            await pause(0.1)
            await self._boot(self._failing)
            self._tell(f"{self._failing.name} is rebooted. It rejoins, and is eased back in.")
            await pause(0.1)
            await self._boot(self._spot)
            self._tell(f"A new {self._spot.name} starts, and its agent reports to gpulb.")
            await pause(0.25)

    async def _fail_gpu(self) -> None:
        node = self._failing
        while not node.engine.in_flight:  # It would prove little on an idle GPU.
            await asyncio.sleep(0.01)
        node.engine.hang()
        node.gpu.raise_xid(_OFF_THE_BUS)
        self.faults += 1
        self._tell(
            f"XID {_OFF_THE_BUS} on {node.name}. Its engine hangs with {_answers(node)} under way."
        )

    def _give_notice(self, seconds: float) -> None:
        self._spot.cloud.give_notice(seconds)
        self.notices += 1
        self._tell(f"Spot notice for {self._spot.name}: it has {seconds:.2g} s to drain.")

    async def _reclaim(self) -> None:
        self._tell(
            f"The cloud takes {self._spot.name} away, with {_answers(self._spot)} under way."
        )
        await self._spot.power_off()

    def _tell(self, text: str) -> None:
        self.events.append(Event(monotonic() - self.began_at, text))


def _answers(node: Node) -> str:
    return counted(node.engine.in_flight, "answer")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
