"""Which backends serve a model on an endpoint, whatever state they are in."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gpulb.core.backend import Backend
from gpulb.core.config import Config
from gpulb.core.engine import Engine, Model, model_key
from gpulb.core.request import Endpoint

UNLISTED = "\0unlisted"  # Stands for every name that no backend or alias has.


class Match(NamedTuple):
    backends: Sequence[Backend]
    models: dict[Backend, Model]  # What each calls it. Absent: pass the client's name on.
    model: str | None  # The fleet's name for it: never a client's text.


class Catalog:
    """A snapshot, built anew when the fleet, its models or the aliases change."""

    def __init__(self, backends: Iterable[Backend], config: Config) -> None:
        self._backends = list(backends)
        self._servers: dict[str, dict[Backend, Model]] = {}
        self._aliases = {
            name: {model_key(alias): model_key(target) for alias, target in pool.aliases.items()}
            for name, pool in config.pools.items()
        }
        for backend in self._backends:
            for key, model in backend.models.items():
                self._servers.setdefault(key, {})[backend] = model
            for alias, target in self._aliases.get(backend.pool, {}).items():
                if target in backend.models:
                    self._servers.setdefault(alias, {})[backend] = backend.models[target]

    def key_of(self, name: str) -> str:
        key = model_key(name)
        return key if key in self._servers else UNLISTED

    def listing(self) -> dict[str, list[tuple[Backend, Model]]]:
        """Every name that clients can ask for, aliases included."""
        return {key: list(servers.items()) for key, servers in sorted(self._servers.items())}

    def match(self, endpoint: Endpoint, key: str | None) -> Match | None:
        """None if the name is unknown. No backends if it is too early to tell."""
        listed = [backend for backend in self._backends if backend.pool in endpoint.pools]
        allowed = self._backends if endpoint.standard else listed
        if key is None:
            backends = _speaking(endpoint, listed or allowed)
            return Match(backends, {}, _only_model(backends))

        servers = self._servers.get(key, {})
        if backends := _speaking(endpoint, [b for b in allowed if b in servers]):
            return Match(backends, servers, model_key(servers[backends[0]].name))
        # A server that lists no models, such as Whisper, judges the name itself.
        if backends := [backend for backend in listed if not backend.models]:
            return Match(backends, {}, None)
        if servers and allowed:
            return None
        if known := [backend for backend in allowed if backend.models]:
            model = _only_model(known)
            return Match(_speaking(endpoint, known), {}, model) if model else None
        return Match(_speaking(endpoint, allowed), {}, None)


def _speaking(endpoint: Endpoint, backends: list[Backend]) -> list[Backend]:
    """Narrow to the engines whose API this is. Others may imitate it, so never to nothing."""
    if not endpoint.engines:
        return backends
    native = [backend for backend in backends if backend.info.engine in endpoint.engines]
    return native or [b for b in backends if b.info.engine is Engine.OTHER] or backends


def _only_model(backends: Sequence[Backend]) -> str | None:
    keys = {key for backend in backends for key in backend.models}
    return keys.pop() if len(keys) == 1 else None
