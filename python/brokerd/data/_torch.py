"""torch, or `None` where it is not installed."""

import importlib
from typing import Any

torch: Any
try:
    torch = importlib.import_module("torch")
except ImportError as error:
    if error.name != "torch":
        raise
    torch = None
