"""PopART's weight updates: each optimizer's state and equations, and what surrounds them in a step."""

from ipu_kit.emulator.updates.rule import StateTensor
from ipu_kit.emulator.updates.updater import ACCUMULATOR_PREFIX, Reduction, Updater

__all__ = ["ACCUMULATOR_PREFIX", "Reduction", "StateTensor", "Updater"]
