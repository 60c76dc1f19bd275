import argparse

from gpulb.cli.admin_client import AdminClient, add_admin_argument


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_admin_argument(parser)


def run(args: argparse.Namespace) -> int:
    AdminClient(args.admin).call("POST", "/api/reload")
    print("reloaded")
    return 0
