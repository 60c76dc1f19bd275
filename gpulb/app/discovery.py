"""Wires in each pool's discovery."""

from gpulb.app.feature import Feature
from gpulb.core.scheduler import Scheduler


class Discovery(Feature):
    name = "discovery"

    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__(scheduler)
