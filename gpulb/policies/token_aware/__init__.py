"""The default policy."""

from gpulb.policies.token_aware.policy import TokenAware

__all__ = ["TokenAware"]
