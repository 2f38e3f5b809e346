"""PopART's weight updates: each optimizer's state and equations, and what surrounds them in a step."""

from ipu_kit.emulator.updates.rule import StateTensor
from ipu_kit.emulator.updates.updater import Reduction, Updater

__all__ = ["Reduction", "StateTensor", "Updater"]
