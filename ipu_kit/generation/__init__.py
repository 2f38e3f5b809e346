"""Text generation: a transformers model, its KV cache on the device, and one executable for every token."""

from ipu_kit.generation.generator import GenerateOutput, Generator
from ipu_kit.generation.request import Request
from ipu_kit.generation.text import Tokenizer

__all__ = ["GenerateOutput", "Generator", "Request", "Tokenizer"]
