"""What the commands of `python -m brokerd` share."""

import importlib
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from types import ModuleType

from . import _connection, _native


def join_running_daemon(args: Namespace) -> None:
    """Unlike `connect`, this never starts a private daemon, which no other program would find."""
    socket, namespace, _ = _native.Client(args.socket, args.namespace, args.command).origin
    _connection.connect(socket, namespace)


def load_module(name: str, parser: ArgumentParser) -> ModuleType:
    """Imports a module by its name or its file."""
    module, path = name, Path(name)
    if name.endswith(".py"):
        # Or another module of that name might be imported in its place.
        if not path.is_file():
            parser.error(f"there is no file {name!r}; give a module's name or its file")
        sys.path.insert(0, str(path.parent.resolve()))
        module = path.stem
    if not module or module.startswith("."):
        parser.error(f"{name!r} is no module's name; give one such as jobs or jobs.py")
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        # What the module itself fails to import deserves its traceback.
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        parser.error(f"cannot import {name!r}: there is no module of that name here; give its file")
