"""The modelled engine in real time, behind an HTTP API that looks like vLLM's."""

from gpulb.sim.server.server import MODEL, EngineServer

__all__ = ["MODEL", "EngineServer"]
