"""A compiled model in use: its steps, weights, optimizer state and checkpoints."""
