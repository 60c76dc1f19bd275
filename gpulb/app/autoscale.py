"""Wires in autoscaling."""

from collections import Counter
from collections.abc import Callable, Iterable

from prometheus_client.registry import Collector

from gpulb.app.feature import Feature, Json
from gpulb.core.backend import Backend
from gpulb.core.scaling.size import Size
from gpulb.metrics.autoscale import AutoscaleCollector
from gpulb.proxy.site import Site


class Autoscale(Feature):
    name = "autoscale"

    def __init__(
        self, site: Site, instance_id: Callable[[Backend], str | None], is_actor: Callable[[], bool]
    ) -> None:
        super().__init__(site.scheduler)

    def collectors(self) -> Iterable[Collector]:
        return [AutoscaleCollector(self._sizes)]

    def extend_status(self, status: Json) -> None:
        sizes = self._sizes()
        for entry in status["pools"]:
            size = sizes[entry["name"]]
            entry.update(desired_backends=size.desired, autoscale=_describe(size))

    def _sizes(self) -> dict[str, Size]:
        counts = Counter(backend.pool for backend in self.scheduler.backends)
        sizes = {}
        for pool in self.scheduler.pool_names:
            limits, count = self.scheduler.config.pool(pool).autoscale, counts[pool]
            sizes[pool] = Size(limits.clamp(count) if limits else count, count, limits)
        return sizes


def _describe(size: Size) -> Json | None:
    if size.limits is None:
        return None
    limits = size.limits
    return {"min": limits.min, "max": limits.max, "current": size.current, "error": size.error}
