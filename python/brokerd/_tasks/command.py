"""`python -m brokerd worker MODULE...`"""

import importlib
import inspect
import signal
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from types import ModuleType
from typing import Any

from .. import _connection, _native
from .remote import RemoteFunction, remote
from .worker import Worker

SUMMARY = "run the tasks of these modules' functions, for a running daemon"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("modules", nargs="+", metavar="MODULE", help="a module's name or file")
    parser.add_argument("--socket", help="the daemon's socket")
    parser.add_argument("--namespace", help="the namespace to join")


def run(args: Namespace, parser: ArgumentParser) -> None:
    # Unlike `connect`, this never starts a private daemon, which no other program would find.
    socket, namespace, _ = _native.Client(args.socket, args.namespace, "worker").origin
    _connection.connect(socket, namespace)
    functions: dict[str, RemoteFunction[..., Any]] = {}
    for name in args.modules:
        if not (found := _functions_of(_load(name, parser))):
            parser.error(f"the module {name!r} has no functions; mark some with @brokerd.remote")
        functions |= {function.name: function for function in found}
    worker = Worker(functions, None)
    # A task that is cut short is retried, as when its worker is killed.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    print(f"serving {', '.join(functions)}", file=sys.stderr, flush=True)
    worker.run()


def _load(name: str, parser: ArgumentParser) -> ModuleType:
    if name.endswith(".py"):
        sys.path.insert(0, str(Path(name).parent.resolve()))
        name = Path(name).stem
    if not name or name.startswith("."):
        parser.error(f"{name!r} is no module's name; give one such as jobs or jobs.py")
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        parser.error(f"cannot import {name!r}: {error}; run this where Python finds it")


def _functions_of(module: ModuleType) -> list[RemoteFunction[..., Any]]:
    """Its remote functions, or if it has none, the public functions that it defines."""
    members = vars(module).items()
    found = [it for _, it in members if isinstance(it, RemoteFunction) and it._function is not None]
    return found or [
        remote(it)
        for name, it in members
        if inspect.isfunction(it) and it.__module__ == module.__name__ and not name.startswith("_")
    ]
