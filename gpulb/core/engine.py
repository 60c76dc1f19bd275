"""What an engine says about itself."""

from dataclasses import dataclass
from enum import StrEnum


class Engine(StrEnum):
    VLLM = "vllm"
    SGLANG = "sglang"
    TGI = "tgi"
    TEI = "tei"
    LLAMA_CPP = "llama.cpp"
    OLLAMA = "ollama"
    TRITON = "triton"
    OTHER = "other"


@dataclass(frozen=True, slots=True)
class Model:
    name: str  # As the engine spells it.
    context_tokens: int | None = None
    ollama_tag: bytes | None = None  # Its JSON entry in Ollama's /api/tags.


@dataclass(frozen=True, slots=True)
class EngineInfo:
    """None always means unknown."""

    engine: Engine = Engine.OTHER
    version: str | None = None
    models: tuple[Model, ...] = ()
    loaded: frozenset[str] | None = None  # Model keys in memory, if it loads them on demand.
    slots: int | None = None  # How many requests it runs at once, if that is fixed.


def model_key(name: str) -> str:
    """The form in which model names are compared."""
    if name.endswith(".gguf"):
        return name.replace("\\", "/").rpartition("/")[2]
    return name.removesuffix(":latest")
