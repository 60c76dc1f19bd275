"""Reads traces: Mooncake JSON lines, Azure CSV and gpulb's own access log."""

from gpulb.sim.readers.files import read_trace
from gpulb.sim.readers.rows import TraceError

__all__ = ["TraceError", "read_trace"]
