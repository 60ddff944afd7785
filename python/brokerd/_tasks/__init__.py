"""Remote functions, the workers that run them, and an executor on top of the same scheduler."""
