"""Builds all that a config needs before any of it is used, so that a bad one changes nothing."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpulb.app.listeners import CannotListenError, Listener, Listeners
from gpulb.app.tls import Certificates, load_certificates
from gpulb.config.load import Check, ConfigError, load_config
from gpulb.core.config import Config
from gpulb.core.policy import Policy
from gpulb.core.section import ConflictError
from gpulb.metrics.access_log import open_log
from gpulb.policies.registry import create_policy


class StartError(Exception):
    """The config is valid, but this machine cannot run it now."""


@dataclass(frozen=True)
class ConfigSource:
    path: Path | None = None
    overrides: Mapping[str, Any] = field(default_factory=dict)  # From flags; they outlast reloads.

    def load(self, checks: Iterable[Check] = ()) -> Config:
        """Raises ConfigError."""
        return load_config(self.path, self.overrides, [load_certificates, *checks])


@dataclass(frozen=True)
class Setup:
    config: Config
    policies: dict[str, Policy]
    certificates: Certificates
    listeners: dict[str, Listener]
    access_log: int | None


def prepare(config: Config, in_use: Mapping[str, Policy], listeners: Listeners) -> Setup:
    """Policies in use are kept, with what they have learned. Raises ConfigError or StartError."""
    policies = {name: in_use.get(name) or create_policy(name) for name in config.policy_names}
    try:
        certificates = load_certificates(config)
        bound = listeners.prepare(config)
    except CannotListenError as error:
        raise StartError(str(error)) from None
    except ConflictError as error:  # A certificate changed after the config was checked.
        raise ConfigError(str(error)) from None
    try:
        access_log = open_log(config.access_log) if config.access_log else None
    except OSError as error:
        listeners.discard(bound)
        cause = os.strerror(error.errno or 0)
        raise StartError(f"cannot open the access log {config.access_log}: {cause}") from None
    return Setup(config, policies, certificates, bound, access_log)
