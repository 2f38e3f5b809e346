"""Reads and validates the YAML that users write, for strategies and jobs alike."""
