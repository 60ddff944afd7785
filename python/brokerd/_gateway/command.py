"""`python -m brokerd gateway`."""

import ipaddress
import math
import re
import socket
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace

SUMMARY = "let Triton's gRPC clients call a running daemon's services"

_UNITS = {"": 1, "B": 1, "KIB": 1 << 10, "MIB": 1 << 20, "GIB": 1 << 30}
_MAX_GRPC_BYTES = (1 << 31) - 1


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--listen",
        type=_address,
        default="127.0.0.1:8001",
        metavar="HOST:PORT",
        help="port 0 takes any that is free (default: %(default)s)",
    )
    add(
        "--max-request-size",
        type=_size,
        default="256MiB",
        metavar="SIZE",
        help="refuse larger requests (default: %(default)s)",
    )
    add(
        "--grace",
        type=_seconds,
        default=5.0,
        metavar="SECONDS",
        help="how long requests may go on after SIGINT or SIGTERM (default: 5)",
    )


def run(args: Namespace, parser: ArgumentParser) -> None:
    import asyncio

    try:
        from .daemon import Daemon
        from .server import Gateway
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in ("google", "grpc", "numpy"):
            raise
        parser.exit(
            2, f"{parser.prog}: {error}; install the extra: pip install 'brokerd[gateway]'\n"
        )
    daemon = Daemon(args.socket, args.namespace)

    async def serve(host: str, port: int) -> None:
        gateway = Gateway(daemon, args.max_request_size)
        try:
            host = _bindable(host, port)
            port = gateway.listen(_joined(host, port))
        except (OSError, RuntimeError, UnicodeError) as error:
            where = _joined(host, port)
            parser.exit(2, f"{parser.prog}: cannot listen on {where!r}: {error}; change --listen\n")
        banner = f"listening on {_joined(host, port)}"
        if not ipaddress.ip_address(host).is_loopback:
            banner += "\nwarning: whoever reaches that address can call every service, unencrypted"
        await gateway.run(args.grace, lambda: print(banner, file=sys.stderr, flush=True))

    asyncio.run(serve(*args.listen))


def _bindable(host: str, port: int) -> str:
    """The host's IP address, for IPv4 if it has both. gRPC would not say why it cannot bind."""
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    family, *_, address = min(found, key=lambda entry: entry[0])
    with socket.socket(family) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.bind(address)
    return str(address[0])


def _joined(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _address(text: str) -> tuple[str, int]:
    found = re.fullmatch(r"(?:\[(.+)\]|([^:\[\]]+)):([0-9]{1,5})", text)
    if not found or int(found[3]) > 65_535:
        raise ArgumentTypeError(f"{text!r} is not HOST:PORT, such as 127.0.0.1:8001 or [::1]:8001")
    return found[1] or found[2], int(found[3])


def _size(text: str) -> int:
    found = re.fullmatch(r"([0-9]{1,12}) ?([A-Z]*)", text.strip().upper())
    size = int(found[1]) * _UNITS.get(found[2], 0) if found else 0
    if not 0 < size <= _MAX_GRPC_BYTES + 1:
        raise ArgumentTypeError(f"{text!r} is not a size of up to 2GiB, such as 64MiB")
    return min(size, _MAX_GRPC_BYTES)


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds <= 86_400:
        raise ArgumentTypeError(f"{text!r} is not a number of seconds from 0 to 86400")
    return seconds
