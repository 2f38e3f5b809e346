"""Runs a prepared graph on PopART, or on the emulator, with the same calls."""
