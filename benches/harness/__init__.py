"""Builds, runs, measures and reports the cases. Uses only the standard library."""
