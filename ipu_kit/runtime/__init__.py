"""Builds sessions and runs them, on the Poplar SDK or on the emulator."""
