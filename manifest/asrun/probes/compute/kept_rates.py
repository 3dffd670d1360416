"""Finds the rates that a model keeps as plain numbers, and may apply by a random draw of its own.

LyCORIS skips a module or some of its ranks that way, and LayerDrop a layer. No dropout function runs.
"""

import weakref
from collections.abc import Callable, Iterable
from typing import Any


class KeptRates:
    """Holds what the trained modules, their children and configs keep under a name with `drop` in it."""

    def __init__(self, trained: Iterable[Any], trusts_configs: bool) -> None:
        names: set[str] = set()
        self._keepers: list[tuple[Callable[[], Any], set[float]]] = []
        for module in {each for parent in trained for each in (parent, *parent.children())}:
            config = vars(module).get("config")
            own, configured = _about_dropping(vars(module)), _about_dropping(getattr(config, "__dict__", {}))
            names.update(own, configured, _about_dropping(module._modules))
            if rates := _rates_in([*own.values(), *(configured.values() if trusts_configs else ())]):
                self._keepers.append((weakref.ref(module), rates))
        self.names = sorted(names)

    def in_training_mode(self) -> set[float]:
        """Return the rates of the modules that are now in training mode."""
        return {rate for held, rates in self._keepers if getattr(held(), "training", False) for rate in rates}


def _about_dropping(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name.lower(): value for name, value in attributes.items() if "drop" in name.lower()}


def _rates_in(values: Iterable[Any]) -> set[float]:
    """Collect the probabilities among some values. PEFT keeps one for each adapter, in a dict."""
    groups = (
        each.values() if type(each) is dict else each if type(each) is list else [each] for each in values
    )
    return {float(rate) for group in groups for rate in group if isinstance(rate, float) and 0 < rate < 1}
