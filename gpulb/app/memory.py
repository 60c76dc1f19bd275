"""What the Scheduler and the data path have learned, as a successor process needs it."""

from time import monotonic

from pydantic import TypeAdapter

from gpulb.app.feature import Feature, Json
from gpulb.core.backend import Backend
from gpulb.core.engine import EngineInfo
from gpulb.core.fleet import OPERATOR, OPERATOR_REASON
from gpulb.proxy.site import Site

_ENGINE_INFO = TypeAdapter(EngineInfo)


class Memory(Feature):
    """It takes over after the features that add backends have added theirs."""

    name = "memory"

    def __init__(self, site: Site) -> None:
        super().__init__(site.scheduler)
        self._site = site

    def hand_over(self) -> Json:
        scheduler, now = self.scheduler, monotonic()
        return {
            "secret": self._site.secret.hex(),
            "backends": {backend.url: self._of_backend(backend) for backend in scheduler.backends},
            "served": {pool: list(keys) for pool, keys in scheduler.router.catalog.served.items()},
            "absent_drained": list(scheduler.fleet.absent_drained),
            "responses": list(scheduler.router.stored_responses.items()),
            "tenants": {account.config.name: account.spent(now) for account in scheduler.accounts},
        }

    def take_over(self, state: Json) -> None:
        scheduler, now = self.scheduler, monotonic()
        if "secret" in state:
            self._site.use_secret(bytes.fromhex(state["secret"]))
        scheduler.router.last_served = {p: set(keys) for p, keys in state.get("served", {}).items()}
        scheduler.router.catalog_changed()
        scheduler.fleet.absent_drained.update(state.get("absent_drained", ()))
        for url, saved in state.get("backends", {}).items():
            if backend := scheduler.backends.at(url):
                self._restore_backend(backend, saved, now)
        for response, url in state.get("responses", ()):
            if backend := scheduler.backends.at(url):
                scheduler.router.remember_response(response, backend)
        for name, (requests, tokens) in state.get("tenants", {}).items():
            if account := scheduler.accounts.get(name):
                account.spend(requests, tokens, now)

    def _of_backend(self, backend: Backend) -> Json:
        return {
            "info": _ENGINE_INFO.dump_python(backend.info, mode="json"),
            "reachable": backend.health.unreachable is None,
            "drained": OPERATOR in backend.drains,
            "learned": dict(self.scheduler.router.policy_of(backend).learned(backend)),
        }

    def _restore_backend(self, backend: Backend, saved: Json, now: float) -> None:
        fleet = self.scheduler.fleet
        fleet.described(backend, _ENGINE_INFO.validate_python(saved["info"]), now)
        if saved["drained"]:
            fleet.drain(backend, OPERATOR, OPERATOR_REASON, now)
        if saved["reachable"]:  # A busy engine can be slow to answer its first probe.
            fleet.probe_passed(backend, now)
        self.scheduler.router.policy_of(backend).recall(backend, saved["learned"])
