"""How a pool grows and shrinks."""

from gpulb.core.section import Section
from gpulb.core.values import Duration


class AutoscaleConfig(Section):
    start_timeout: Duration = 600
