"""`python -m brokerd worker MODULE...`"""

import contextlib
import inspect
import signal
import sys
from argparse import ArgumentParser, Namespace
from types import ModuleType
from typing import Any

from .. import _oom
from .._cli import join_running_daemon, load_module
from .._errors import ShutDown
from .decorator import remote
from .remote import RemoteFunction
from .worker import Worker

SUMMARY = "run the tasks of these modules' functions, for a running daemon"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("modules", nargs="+", metavar="MODULE", help="a module's name or file")


def run(args: Namespace, parser: ArgumentParser) -> None:
    join_running_daemon(args)
    functions: dict[str, RemoteFunction[..., Any]] = {}
    for name in args.modules:
        if not (found := _functions_of(load_module(name, parser))):
            parser.error(f"the module {name!r} has no functions; mark some with @brokerd.remote")
        functions |= {function.name: function for function in found}
    _oom.prefer_this_process()
    worker = Worker(functions, None)
    # A task that is cut short is retried, as when its worker is killed.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    print(f"serving {', '.join(functions)}", file=sys.stderr, flush=True)
    with contextlib.suppress(ShutDown):
        worker.run()


def _functions_of(module: ModuleType) -> list[RemoteFunction[..., Any]]:
    """Its remote functions, or if it has none, the public functions that it defines."""
    members = vars(module).items()
    found = [it for _, it in members if isinstance(it, RemoteFunction) and it._function is not None]
    return found or [
        remote(it)
        for name, it in members
        if inspect.isfunction(it) and it.__module__ == module.__name__ and not name.startswith("_")
    ]
