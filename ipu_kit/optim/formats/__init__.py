"""Optimizer state in other frameworks' terms. Each module has `write(state, exchange)` and its inverse."""
