"""Wires in the dashboard and what it remembers."""

from gpulb.app.feature import Feature
from gpulb.metrics.traffic import TrafficCollector
from gpulb.proxy.site import Site


class Dashboard(Feature):
    name = "dashboard"

    def __init__(self, site: Site, traffic: TrafficCollector) -> None:
        super().__init__(site.scheduler)
