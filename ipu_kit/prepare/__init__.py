"""The compiler: takes a model through capture, lowering and the passes, with no device."""
