"""`python -m brokerd COMMAND`. A command is a module with `SUMMARY`, `add_arguments` and `run`."""

import argparse

from ._calls import command as serve
from ._errors import BrokerError
from ._gateway import command as gateway
from ._tasks import command as worker

_COMMANDS = {"gateway": gateway, "serve": serve, "worker": worker}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m brokerd")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        own = commands.add_parser(name, help=command.SUMMARY, description=command.SUMMARY)
        command.add_arguments(own)
        own.add_argument("--socket", metavar="PATH", help="the daemon (default: as for brokerctl)")
        own.add_argument("--namespace", metavar="NAME", help="(default: as for brokerctl)")
    args = parser.parse_args()
    try:
        _COMMANDS[args.command].run(args, commands.choices[args.command])
    except BrokerError as error:
        parser.exit(2, f"{parser.prog} {args.command}: {error}\n")


if __name__ == "__main__":
    main()
