"""Finds the parameters that a script changes in place after their last update, at no cost to each step.

torch counts each tensor's changes in place. An optimizer adds the same number to that count at every step,
so the sampled steps tell what the count should be at any later one.
"""

from collections.abc import Mapping
from typing import Any


class Edits:
    """Follows the counts of the parameters' changes."""

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}
        self._steps = -1
        """The steps that had been taken when the counts were read."""
        self._each_step: int | None = None
        """The most that one step adds to a count."""
        self._by_design: set[str] = set()
        """The parameters that change between any two steps, as by clamping."""

    def before_update(self, parameters: Mapping[str, Any], steps: int) -> None:
        if steps == self._steps:
            self._by_design |= {name for name, count in self._since(parameters).items() if count}

    def after_update(self, parameters: Mapping[str, Any], steps: int) -> None:
        if steps == self._steps + 1:
            self._each_step = max([self._each_step or 0, *self._since(parameters).values()])
        self._steps = steps
        self._counts = {name: p._version for name, p in parameters.items() if p.grad is not None}

    def edited(self, parameters: Mapping[str, Any], steps: int) -> list[str]:
        """Name the parameters that have changed more often than most. Loading a state changes them all."""
        if self._each_step is None:
            return []
        expected, counts = self._each_step * (steps - self._steps), self._since(parameters)
        more = [name for name, count in counts.items() if count > expected]
        return more if len(more) <= sum(count == expected for count in counts.values()) else []

    def _since(self, parameters: Mapping[str, Any]) -> dict[str, int]:
        return {
            name: parameters[name]._version - count
            for name, count in self._counts.items()
            if name in parameters and name not in self._by_design
        }
