"""Hugging Face's `Trainer` on IPUs. It needs the `hf` extra."""

from ipu_kit.hf.trainer import Trainer

__all__ = ["Trainer"]
