"""The tracer: records the torch calls of one forward pass as graph nodes."""
