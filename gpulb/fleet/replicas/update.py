"""The one message that replicas send each other.

Releases run side by side in a rolling upgrade. A field may be added, with a default, since
readers ignore what they do not know. Any other change needs a new VERSION, which is in every key.
"""

from dataclasses import dataclass, field
from typing import Annotated, Any

import orjson
from pydantic import Field, FiniteFloat, NonNegativeInt, PositiveInt, TypeAdapter

VERSION = 1
INTERVAL = 0.05
WHOLE_INTERVAL = 1.0  # What is otherwise sent only as it changes is repeated this often.
LIFETIME = 3.0  # Of what a replica said of its load.

# A backend's URL, the prompt's bytes and tokens, its blocks' hashes and ends, and its cache key.
SentPrompt = tuple[str, PositiveInt, PositiveInt, list[int], list[int], int | None]
# Open requests, running totals of requests and tokens, and how much of each allowance is spent.
TenantUse = tuple[NonNegativeInt, int, int, FiniteFloat, FiniteFloat]
# A backend's URL, who drains it, when that last changed, and the reason. None: undrained.
DrainState = tuple[str, str, FiniteFloat, str | None]
# An agent, its report's sequence number, and the report.
AgentReport = tuple[str, int, str]


@dataclass
class JobsOwner:
    """Where the owner of the jobs directory answers, and what it has to do."""

    url: str
    certificate: Annotated[str, Field(pattern="^[0-9a-f]{64}$")] | None = None  # Its SHA-256.
    backlog: dict[str, tuple[int, int, int]] = field(default_factory=dict)  # By pool.
    status: dict[str, Any] = field(default_factory=dict)


@dataclass
class Update:
    """Counts are absolute, so an update that is lost is made good by a later one."""

    replica: str
    in_flight: dict[str, NonNegativeInt] = field(default_factory=dict)  # By backend URL.
    queued: dict[str, NonNegativeInt] = field(default_factory=dict)  # By pool.
    is_placing: bool = False  # It has given a backend a request lately.
    is_last: bool = False
    prompts: list[SentPrompt] = field(default_factory=list)
    responses: list[tuple[int, str]] = field(default_factory=list)  # Stored ones, and their URLs.
    tenants: dict[str, TenantUse] = field(default_factory=dict)
    drains: list[DrainState] = field(default_factory=list)
    reports: list[AgentReport] = field(default_factory=list)
    jobs: JobsOwner | None = None


_UPDATE = TypeAdapter(Update)


def encode(update: Update) -> bytes:
    return orjson.dumps({name: value for name, value in vars(update).items() if value})


def decode(data: bytes) -> Update:
    """Raises ValueError."""
    update = _UPDATE.validate_python(orjson.loads(data))
    if any(len(hashes) != len(ends) for _, _, _, hashes, ends, _ in update.prompts):
        raise ValueError("a block of a prompt has no end")
    return update
