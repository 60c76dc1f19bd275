"""What a backend's GPUs and engine report, and what routing makes of it."""

from dataclasses import dataclass

READING_LIFETIME = 15.0


@dataclass(frozen=True, slots=True)
class Gpu:
    """One GPU's readings. None means unknown, never zero."""

    uuid: str
    name: str | None = None
    utilization: float | None = None  # 0 to 1.


@dataclass(frozen=True, slots=True)
class EngineLoad:
    """The engine's own view, a few seconds old. None means unknown, never zero."""

    running: int | None = None
    waiting: int | None = None
    kv_used: float | None = None  # 0 to 1.
    kv_capacity: int | None = None  # Tokens.


class Telemetry:
    """One backend's latest readings. They expire: silence means unknown."""

    def __init__(self) -> None:
        self.gpus: tuple[Gpu, ...] = ()
        self.load: EngineLoad | None = None
        self.fault: str | None = None  # A hardware fault, in words.
        self.weight_factor = 1.0
        self.outside_requests = 0  # On the engine, but not sent by this proxy.
        self._gpus_at = self._load_at = 0.0

    def report_gpus(self, gpus: tuple[Gpu, ...], now: float) -> None:
        self.gpus, self._gpus_at = gpus, now

    def report_load(self, load: EngineLoad, now: float) -> None:
        self.load, self._load_at = load, now

    def age(self, peak_in_flight: int, now: float) -> None:
        """Called twice a second, with the most that this proxy had in flight since last time."""
        if now - self._gpus_at > READING_LIFETIME:
            self.gpus = ()
        if now - self._load_at > READING_LIFETIME:
            self.load = None
