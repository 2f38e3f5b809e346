"""A job's data: its sources, splits, order and binding to the model's inputs."""
