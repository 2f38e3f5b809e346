"""Runs a torch module on PopTorch, under the same `Session` as PopART."""
