"""gpulb's public Python interface: what a balancing policy needs, and the built-in ones.

A plug-in registers its class under the entry-point group `gpulb.policies`.
"""

from gpulb.core.backend import Backend
from gpulb.core.policy import Policy
from gpulb.core.request import Request
from gpulb.core.ticket import Attempt
from gpulb.policies.least_connections import LeastConnections
from gpulb.policies.p2c import PowerOfTwoChoices
from gpulb.policies.round_robin import RoundRobin
from gpulb.policies.token_aware import TokenAware
from gpulb.policies.weighted import Weighted

__all__ = [
    "Attempt",
    "Backend",
    "LeastConnections",
    "Policy",
    "PowerOfTwoChoices",
    "Request",
    "RoundRobin",
    "TokenAware",
    "Weighted",
]
