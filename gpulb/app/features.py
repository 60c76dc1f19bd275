"""Which optional parts the daemon has, and how they are joined to each other."""

import asyncio
from collections.abc import Callable

from gpulb.app.agents import Agents
from gpulb.app.autoscale import Autoscale
from gpulb.app.dashboard import Dashboard
from gpulb.app.discovery import Discovery
from gpulb.app.feature import Feature
from gpulb.app.jobs import Jobs
from gpulb.app.memory import Memory
from gpulb.app.replicas import Replicas
from gpulb.metrics.traffic import TrafficCollector
from gpulb.proxy.gateway import Gateway


def build_features(
    gateway: Gateway,
    traffic: TrafficCollector,
    is_upgrading: Callable[[], bool],
    admin_port: Callable[[], int],
) -> tuple[list[Feature], Callable[[], asyncio.Protocol]]:
    """The features, in the order in which they take over, and what serves the agents' port."""
    site = gateway.site

    def counts_all() -> bool:
        """Whether a backend that looks empty can be trusted to be so."""
        return replicas.hears_all() and not is_upgrading()

    agents = Agents(site.scheduler, counts_all)
    jobs = Jobs(gateway)
    replicas = Replicas(gateway, agents, jobs, admin_port)
    autoscale = Autoscale(site, agents.instance_id, replicas.is_actor, may_remove=counts_all)
    features = [
        agents,
        Discovery(site.scheduler),
        Memory(site),
        autoscale,
        jobs,
        replicas,
        # Last, since it sums up what the others add to the status.
        Dashboard(site, traffic, replicas, autoscale.sizes),
    ]
    return features, agents.intake.port.new_connection
