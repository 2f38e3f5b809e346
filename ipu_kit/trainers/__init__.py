"""What the adapters for Hugging Face and Lightning share: the step of a training loop, run by sessions."""
