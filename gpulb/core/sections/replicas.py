"""How replicas find each other."""

from gpulb.core.section import Section
from gpulb.core.values import Secret


class ReplicasConfig(Section):
    redis: Secret
    share_port: bool = False
