"""Which of a node's GPUs are the engine's."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Protocol, TypeVar

_NAME = re.compile(r"\d+(:\d+)?|(GPU|MIG)-[\w/-]{1,100}", re.ASCII | re.IGNORECASE)


class Device(Protocol):
    """A whole card, or a MIG slice of one."""

    @property
    def uuid(self) -> str: ...

    @property
    def other_names(self) -> Sequence[str]:
        """Its index, and for a slice also the index and UUID of its card."""


D = TypeVar("D", bound=Device)


class NoSuchGpuError(Exception):
    """`--gpus` names one that a sound node does not have."""


@dataclass(frozen=True)
class Selection:
    names: tuple[str, ...] | None = None  # None is every visible GPU.
    origin: str = "--gpus"
    in_cuda_order: bool = False  # Its numbers count from the fastest card, not along the bus.

    @classmethod
    def from_flag(cls, text: str) -> "Selection":
        if text.strip().lower() == "all":
            return cls()
        names = _split(text)
        for name in names or ("",):
            if not _NAME.fullmatch(name):
                raise ValueError(f"{name!r} is not a GPU's index or UUID, such as 0, 0:1 or GPU-…")
        return cls(names)

    @classmethod
    def from_environment(cls, environment: Mapping[str, str]) -> "Selection":
        text = environment.get("CUDA_VISIBLE_DEVICES")
        if text is None or text.strip().lower() == "all":
            return cls()
        names = tuple(takewhile(_NAME.fullmatch, _split(text)))  # CUDA stops at a bad one too.
        by_bus = environment.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
        numbered = any(name.isdecimal() for name in names)
        return cls(names, "CUDA_VISIBLE_DEVICES", in_cuda_order=numbered and not by_bus)

    def choose(self, devices: Sequence[D]) -> tuple[list[D], list[str]]:
        """The devices that it names, and the names that fit none."""
        if self.names is None:
            return list(devices), []
        chosen = [d for d in devices if any(_is_named(d, name) for name in self.names)]
        return chosen, [name for name in self.names if not any(_is_named(d, name) for d in chosen)]

    def describe_missing(self, missing: Sequence[str], devices: Sequence[Device]) -> str:
        there = ", ".join(f"{device.other_names[0]} ({device.uuid})" for device in devices)
        return f"{self.origin} names {', '.join(missing)}, but this node has {there or 'no GPU'}"


def _split(text: str) -> tuple[str, ...]:
    return tuple(text.replace(",", " ").split())


def _is_named(device: Device, name: str) -> bool:
    known, name = [each.lower() for each in (device.uuid, *device.other_names)], name.lower()
    # As in CUDA, the start of a UUID will do.
    abbreviates = not name[0].isdecimal() and "/" not in name
    return name in known or (abbreviates and any(each.startswith(name) for each in known))
