"""`python -m brokerd serve`."""

import argparse
import re
import signal
import sys
from collections.abc import Callable
from typing import Any

from .. import _oom
from .._cli import join_running_daemon, load_module
from . import signals
from .server import GRACE, Server, drain_all, loading

SUMMARY = "serve a function or a generator as a service's handler, for a running daemon"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("handler", metavar="MODULE:HANDLER", help="such as speech:synthesize")
    add("--name", help="the service (default: the handler's name)")
    add("--concurrency", type=int, default=1, metavar="N", help="serve N requests at once")
    add("--batch-size", type=int, metavar="N", help="give the handler lists of up to N requests")
    add("--batch-delay", type=float, default=0.0, metavar="SECONDS", help="wait to fill a batch")
    add("--sequence-idle", type=float, default=60.0, metavar="SECONDS", help="(default: 60)")
    summary = f"how long calls may go on after SIGINT or SIGTERM (default: {GRACE:g})"
    add("--grace", type=float, default=GRACE, metavar="SECONDS", help=summary)
    for side in ("input", "output"):
        summary = f"declare an {side} to the gateway, such as image:FP32:-1,3"
        add(f"--{side}", type=_tensor, action="append", metavar="NAME:DATATYPE:SHAPE", help=summary)


def run(args: argparse.Namespace, parser: argparse.ArgumentParser) -> None:
    join_running_daemon(args)
    _oom.prefer_this_process()
    module, _, path = args.handler.partition(":")
    if not module or not path:
        parser.error(f"{args.handler!r} is not MODULE:HANDLER, such as speech:synthesize")
    name = args.name or path.rpartition(".")[2]
    # Importing the module may load a model.
    with loading(name):
        handler = _load(module, path, parser)
        try:
            server = Server(
                name,
                handler,
                concurrency=args.concurrency,
                batch_size=args.batch_size,
                batch_delay=args.batch_delay,
                sequence_idle=args.sequence_idle,
                inputs=args.input and dict(args.input),
                outputs=args.output and dict(args.output),
                grace=args.grace,
            )
        except (TypeError, ValueError) as error:
            parser.error(str(error))
    with signals.caught([signal.SIGINT, signal.SIGTERM], drain_all):
        print(f"serving {name!r}", file=sys.stderr, flush=True)
        server.run()


def _tensor(text: str) -> tuple[str, tuple[Any, ...]]:
    found = re.fullmatch(r"(.+):(\w+):(-?\d+(?:,-?\d+)*|)(:optional)?", text)
    if not found:
        raise argparse.ArgumentTypeError(f"{text!r} is not a tensor such as image:FP32:-1,3")
    name, datatype, sizes, optional = found.groups()
    shape = [int(size) for size in sizes.split(",") if size]
    return name, (datatype, shape, "optional") if optional else (datatype, shape)


def _load(module: str, path: str, parser: argparse.ArgumentParser) -> Callable[[Any], object]:
    found: Any = load_module(module, parser)
    for name in path.split("."):
        if not hasattr(found, name):
            parser.error(f"module {module!r} has no {path!r}")
        found = getattr(found, name)
    handler: Callable[[Any], object] = found
    return handler
