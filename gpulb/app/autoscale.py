"""Wires in autoscaling."""

from collections.abc import Callable

from gpulb.app.feature import Feature
from gpulb.core.backend import Backend
from gpulb.proxy.site import Site


class Autoscale(Feature):
    name = "autoscale"

    def __init__(
        self, site: Site, instance_id: Callable[[Backend], str | None], is_actor: Callable[[], bool]
    ) -> None:
        super().__init__(site.scheduler)
