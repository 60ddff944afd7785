"""Builds, runs, measures and reports the cases. Only `charts` needs more than Python."""
