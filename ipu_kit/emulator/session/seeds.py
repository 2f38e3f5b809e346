"""The random seed on the device: two 32-bit words that advance with every micro-batch."""

from __future__ import annotations

from typing import Sequence

from ipu_kit.emulator.engine import derive_seed
from ipu_kit.emulator.exceptions import popart_runtime_error

_WORD = 2**32


class Seeds:
    """The operators' seed, and the generator state that it starts, which drives stochastic rounding.

    Each replica adds its index among all `replicas` to the low word. This process's first is `offset`.
    """

    def __init__(self, replicas: int, offset: int, state_length: int) -> None:
        self._replicas, self._offset, self._state_length = replicas, offset, state_length
        self.start(0)

    def start(self, seed: int) -> None:
        self._seed = (seed % _WORD, seed // _WORD)
        self._state = list(self._seed)  # Words beyond the first two are only stored.
        self._seed_age = self._state_age = 0

    def advance(self, micro_batches: int) -> None:
        self._seed_age += micro_batches
        self._state_age += micro_batches

    def current(self) -> int:
        low, high = self._words(self._seed, self._seed_age, self._offset)
        return high * _WORD + low

    def for_micro_batches(self, count: int, replicas: Sequence[int], only_rounding: bool) -> list[int]:
        """The seeds of the next `count` micro-batches on each of `replicas`, replica varying fastest."""
        start, age = (self._state, self._state_age) if only_rounding else (self._seed, self._seed_age)
        ages = range(age + 1, age + count + 1)
        return [derive_seed(*self._words(start, age, self._offset + r)) for age in ages for r in replicas]

    def for_update(self) -> int:
        """The same on every replica, which keeps their weights equal."""
        return derive_seed(-1, *self._words(self._state, self._state_age, 0))

    def state(self) -> list[int]:
        words = [*self._words(self._state, self._state_age, 0), *self._state[2:]]
        return words + [0] * (self._state_length - len(words))

    def restore(self, state: list[int]) -> None:
        if len(state) != self._state_length:
            raise popart_runtime_error(
                f"This device's RNG state has {self._state_length} words, not {len(state)}."
            )
        self._state, self._state_age = state, 0

    def _words(self, start: Sequence[int], age: int, replica: int) -> tuple[int, int]:
        return (start[0] + age * self._replicas + replica) % _WORD, (start[1] + age) % _WORD
