import argparse

from gpulb.cli.admin_client import AdminClient
from gpulb.cli.drain import act_on, add_backend_arguments
from gpulb.cli.table import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_backend_arguments(parser)


def run(args: argparse.Namespace) -> int:
    backend = act_on(AdminClient(args.admin), args.name, "undrain")
    if backend["state"] == "ready":
        print(f"{args.name} is ready")
    else:
        print(f"{args.name} is undrained, but {backend['state']}: {printable(backend['reason'])}")
    return 0
