"""Tells the program's own source files from those of libraries."""

import os
import sysconfig

_ROOTS = (sysconfig.get_path("stdlib") + os.sep, os.path.dirname(__file__) + os.sep, "<frozen ")


def is_library(file: str) -> bool:
    return file.startswith(_ROOTS) or "-packages/" in file
