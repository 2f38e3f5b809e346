"""Compiles a prepared graph and runs it, through PopART or PopTorch."""
