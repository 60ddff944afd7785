"""The Python processes that the cases start."""
