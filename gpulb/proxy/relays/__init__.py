"""The ways in which an engine's reply reaches the client."""

from gpulb.proxy.relays.base import Answer, Relay
from gpulb.proxy.relays.choice import relay_for

__all__ = ["Answer", "Relay", "relay_for"]
