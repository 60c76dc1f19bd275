import argparse
import sys
import time
from typing import Any
from urllib.parse import quote

from gpulb.admin.words import counted
from gpulb.cli.admin_client import AdminClient, add_admin_argument
from gpulb.cli.errors import CommandError, UsageError

_POLL_INTERVAL = 0.25
_REPLICA_LAG = 2.0  # Another replica may hear of the drain, or be heard again, this much later.
_LONGEST_OUTAGE = 10.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_backend_arguments(parser)
    parser.add_argument("--wait", action="store_true", help="return once the backend is empty")


def add_backend_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the backend, as `gpulb status` names it")
    add_admin_argument(parser)


def act_on(admin: AdminClient, name: str, action: str) -> Any:
    if not name:
        raise UsageError("NAME is empty")
    return admin.call("POST", f"/api/backends/{quote(name, '', errors='replace')}/{action}")


def run(args: argparse.Namespace) -> int:
    admin, name = AdminClient(args.admin), args.name
    in_flight = act_on(admin, name, "drain")["in_flight"]
    print(f"{name} is draining, with {counted(in_flight, 'request')} to finish", flush=True)
    if not args.wait:
        return 0
    backend = _wait_until_empty(admin, name)
    print(f"{name} is empty" if backend else f"{name} has left the fleet")
    if backend and (others := (backend.get("engine_load") or {}).get("outside_requests")):
        warning = f"its engine still counts {counted(others, 'request')} from elsewhere"
        print(f"gpulb: {warning}", file=sys.stderr)
    return 0


def _wait_until_empty(admin: AdminClient, name: str) -> Any:
    """Its last entry in the status, or None if it has left the fleet."""
    empty_since, has_warned = None, False
    while True:
        status, now = _status(admin), time.monotonic()
        entries = [backend for backend in status["backends"] if backend["name"] == name]
        if not entries:
            return None
        if any(entry["state"] != "draining" and not entry["drained"] for entry in entries):
            raise CommandError(f"{name} was undrained before it was empty")
        replicas = status.get("replicas")
        if replicas and not replicas["connected"] and not has_warned:
            has_warned = True
            print("gpulb: waiting for Redis, to hear of other replicas' requests", file=sys.stderr)
        # An old process, like a replica that cannot be heard, may have requests on it.
        is_unknown = status.get("upgrading") or (replicas and not replicas["connected"])
        if is_unknown or any(entry["in_flight"] for entry in entries):
            empty_since = None
        else:
            empty_since = empty_since or now
            if not replicas or now - empty_since >= _REPLICA_LAG:
                return entries[0]
        time.sleep(_POLL_INTERVAL)


def _status(admin: AdminClient) -> Any:
    """One lost poll must not end a wait that may have lasted minutes."""
    deadline = time.monotonic() + _LONGEST_OUTAGE
    while True:
        try:
            return admin.call("GET", "/api/status")
        except CommandError:
            if time.monotonic() > deadline:
                raise
        time.sleep(_POLL_INTERVAL)
