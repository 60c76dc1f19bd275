"""A load balancer for GPU inference servers. Only `gpulb.policies` is public."""

__version__ = "0.1.0"
