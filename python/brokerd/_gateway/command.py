"""`python -m brokerd gateway`."""

import contextlib
import ipaddress
import math
import re
import socket
import stat
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator
from pathlib import Path

SUMMARY = "let Triton's gRPC clients call a running daemon's services"

_UNITS = {"": 1, "B": 1, "KIB": 1 << 10, "MIB": 1 << 20, "GIB": 1 << 30}
_MAX_GRPC_BYTES = (1 << 31) - 1
_MIN_TOKEN_LENGTH, _MAX_TOKEN_LENGTH = 16, 4096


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
    add = parser.add_argument_group(
        "who is admitted",
        "By default, the users of this machine who are members of the namespace. An address other "
        "than loopback needs --tls-client-ca, --token-file or --open.",
    ).add_argument
    add("--tls-cert", type=_file, metavar="FILE", help="serve TLS with this chain, in PEM")
    add("--tls-key", type=_file, metavar="FILE", help="the private key of --tls-cert")
    add(
        "--tls-client-ca",
        type=_file,
        metavar="FILE",
        help="admit the clients whose certificate one of these authorities has signed",
    )
    add(
        "--token-file",
        type=_token,
        dest="token",
        metavar="FILE",
        help="admit the clients that send this token, as `authorization: Bearer TOKEN`",
    )
    add("--open", action="store_true", help="admit whoever reaches the address")


def run(args: Namespace, parser: ArgumentParser) -> None:
    import asyncio

    try:
        from . import admission, owners, tls
        from .daemon import Daemon
        from .server import Gateway
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in ("google", "grpc", "numpy"):
            raise
        parser.exit(
            2, f"{parser.prog}: {error}; install the extra: pip install 'brokerd[gateway]'\n"
        )

    @contextlib.contextmanager
    def explained(action: str, advice: str) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError, UnicodeError) as error:
            parser.exit(2, f"{parser.prog}: cannot {action}: {error}; {advice}\n")

    listening = f"listen on {_joined(*args.listen)!r}", "change --listen"
    with explained(*listening):
        host = _resolve(*args.listen)
    _check_admission(args, host, parser)
    with explained("serve TLS", "check the files of the --tls flags"):
        credentials = args.tls_cert and tls.load(args.tls_cert, args.tls_key, args.tls_client_ca)
    daemon = Daemon(args.socket, args.namespace)

    def admitted(port: int) -> admission.Admission:
        if args.token:
            return admission.TokenHolders(args.token)
        if args.open or args.tls_client_ca:
            return admission.Anyone()
        with explained("tell which user a client is", "give --token-file or --tls-client-ca"):
            owners.check_available(host)
        return admission.Members(daemon, (host, port))

    async def serve() -> None:
        gateway = Gateway(daemon, args.max_request_size)
        with explained(*listening):
            _check_bindable(host, args.listen[1])
            port = gateway.listen(_joined(host, args.listen[1]), credentials)
        banner = f"listening on {_joined(host, port)}"
        if not args.tls_cert and not ipaddress.ip_address(host).is_loopback:
            banner += "\nwarning: without --tls-cert, all that clients send can be read on its way"
        await gateway.run(
            admitted(port), args.grace, lambda: print(banner, file=sys.stderr, flush=True)
        )

    asyncio.run(serve())


def _check_admission(args: Namespace, host: str, parser: ArgumentParser) -> None:
    has_credentials = args.token or args.tls_client_ca
    if bool(args.tls_cert) != bool(args.tls_key) or (args.tls_client_ca and not args.tls_cert):
        parser.error("TLS needs both --tls-cert and --tls-key")
    if args.open and has_credentials:
        parser.error("--open admits anyone, so it cannot go with --token-file or --tls-client-ca")
    if not (args.open or has_credentials or ipaddress.ip_address(host).is_loopback):
        parser.error(
            f"whoever reaches {host} could call every service; give --tls-client-ca or "
            "--token-file, or --open if that is what you want"
        )


def _resolve(host: str, port: int) -> str:
    """The host's IP address, for IPv4 if it has both."""
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    return str(min(found, key=lambda entry: entry[0])[4][0])


def _check_bindable(host: str, port: int) -> None:
    """gRPC would not say why it cannot bind."""
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.bind((host, port))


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


def _file(text: str) -> Path:
    try:
        Path(text).open("rb").close()
    except OSError as error:
        raise ArgumentTypeError(f"cannot read {text!r}: {error.strerror}") from None
    return Path(text)


def _token(text: str) -> bytes:
    path = _file(text)
    if path.stat().st_mode & stat.S_IROTH:
        raise ArgumentTypeError(f"every user can read {text!r}; run `chmod o-r` on it")
    with path.open("rb") as file:
        token = file.read(_MAX_TOKEN_LENGTH + 3).strip()
    if not re.fullmatch(rb"[!-~]{%d,%d}" % (_MIN_TOKEN_LENGTH, _MAX_TOKEN_LENGTH), token):
        raise ArgumentTypeError(
            f"{text!r} must hold one word of {_MIN_TOKEN_LENGTH} to {_MAX_TOKEN_LENGTH} ASCII "
            "characters; make one with `openssl rand -hex 32`"
        )
    return token
