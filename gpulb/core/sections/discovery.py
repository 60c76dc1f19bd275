"""Where a pool finds its backends."""

from gpulb.core.section import Section


class DiscoveryConfig(Section):
    pass
