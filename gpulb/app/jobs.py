"""Wires in the job queue."""

from gpulb.app.feature import Feature
from gpulb.proxy.gateway import Gateway


class Jobs(Feature):
    name = "jobs"

    def __init__(self, gateway: Gateway) -> None:
        super().__init__(gateway.site.scheduler)
