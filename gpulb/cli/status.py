import argparse
import json

from gpulb.cli.admin_client import AdminClient, add_admin_argument


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_admin_argument(parser)
    parser.add_argument("--json", action="store_true", help="print /api/status as it is")


def run(args: argparse.Namespace) -> int:
    status = AdminClient(args.admin).call("GET", "/api/status")
    print(json.dumps(status, indent=2))
    return 0
