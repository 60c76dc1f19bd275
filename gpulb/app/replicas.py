"""Wires in what replicas share."""

from gpulb.app.agents import Agents
from gpulb.app.feature import Feature
from gpulb.app.jobs import Jobs
from gpulb.proxy.gateway import Gateway


class Replicas(Feature):
    name = "replicas"

    def __init__(self, gateway: Gateway, agents: Agents, jobs: Jobs) -> None:
        super().__init__(gateway.site.scheduler)

    def is_actor(self) -> bool:
        """Whether this process is the one that drives autoscaling."""
        return True
