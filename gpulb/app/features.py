"""Which optional parts the daemon has, and how they are joined to each other."""

from aiohttp import web

from gpulb.app.agents import Agents
from gpulb.app.feature import Feature
from gpulb.app.memory import Memory
from gpulb.metrics.traffic import TrafficCollector
from gpulb.proxy.gateway import Gateway


def build_features(
    gateway: Gateway, traffic: TrafficCollector
) -> tuple[list[Feature], web.Application]:
    """The features, in the order in which they take over, and the app for the agents' port."""
    site = gateway.site
    agents = Agents(site.scheduler)
    return [agents, Memory(site)], agents.web_app
