import argparse
import json
from pathlib import Path

from gpulb.app.setup import ConfigSource
from gpulb.cli.errors import UsageError
from gpulb.config.load import ConfigError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-c", "--config", type=Path, metavar="FILE", required=True)
    parser.add_argument(
        "--json", action="store_true", help="print the effective config, with secrets hidden"
    )


def run(args: argparse.Namespace) -> int:
    try:
        config = ConfigSource(args.config).load()
    except ConfigError as error:
        raise UsageError(error) from None
    if args.json:
        print(json.dumps(config.model_dump(mode="json"), indent=2))
    else:
        backends = f"{len(config.backends)} backend{'' if len(config.backends) == 1 else 's'}"
        print(f"{args.config} is valid: {backends}, policy {config.policy}")
    return 0
