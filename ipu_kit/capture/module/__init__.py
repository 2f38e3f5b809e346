"""A torch module around the trace: its weights, its outputs and what it must not change."""
