"""PopART's sessions: what is checked at construction, compiled by `prepareDevice`, and run in a step."""

from ipu_kit.emulator.session.allocation import allocated_bytes
from ipu_kit.emulator.session.api import InferenceSession, TrainingSession

__all__ = ["InferenceSession", "TrainingSession", "allocated_bytes"]
