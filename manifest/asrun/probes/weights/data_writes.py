"""Finds the parameters that a plain loop changes through `.data` after its last step.

torch does not count such a change on the parameter. It counts it on the tensor that `.data` returned, so
those tensors are kept until the next step. A step that does not use `.data` pays nothing.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from asrun.instrument.compiling import before_any
from asrun.instrument.probe import TrainingState

_MOST_KEPT = 16
_DATA: Any = torch.Tensor.data


@dataclass(slots=True)
class _Use:
    """What has been done with one parameter's `.data`."""

    name: str
    steps: int = -1
    """The steps that had been taken at the latest use. The next three fields are about that moment."""
    given: list[Any] = field(default_factory=list)
    is_written: bool = False
    was_compared: bool = False
    by_optimizer: bool = False
    """Whether the optimizer itself writes through `.data`."""

    def has_changed(self) -> bool:
        return self.is_written or any(each._version for each in self.given)


class DataWrites:
    """Stands in for `Parameter.data` from the first update until the model is let go or anything is compiled.

    A parameter that is also written between earlier steps, as by clamping, changes by design.
    """

    def __init__(self, training: TrainingState) -> None:
        self._training = training
        self._uses: dict[int, _Use] = {}
        self._property = property(self._get, self._set)
        self._has_started = False

    def before_update(self) -> None:
        self._uses = {key: use for key, use in self._uses.items() if not self._is_changed_now(use)}

    def after_update(self, parameters: Mapping[str, Any]) -> None:
        for use in filter(self._is_changed_now, self._uses.values()):
            use.by_optimizer = True
        if not self._has_started:
            self._has_started = True
            if "data" not in vars(torch.nn.Parameter) and before_any(self.close):
                self._uses = {id(p): _Use(name) for name, p in parameters.items() if p.grad is not None}
                torch.nn.Parameter.data = self._property

    def edited(self) -> list[str]:
        """Name the parameters that were changed since the last step."""
        return [use.name for use in self._uses.values() if self._is_changed_now(use)]

    def close(self) -> None:
        if vars(torch.nn.Parameter).get("data") is self._property:
            del torch.nn.Parameter.data
        self._uses = {}

    def _is_changed_now(self, use: _Use) -> bool:
        return use.steps == self._training.steps and use.has_changed()

    def _use_of(self, parameter: Any) -> _Use | None:
        """Return a watched parameter's use since the last step, and forget one that changes by design."""
        use = self._uses.get(id(parameter))
        if use and use.steps != self._training.steps:
            if not use.by_optimizer and (use.was_compared or use.has_changed()):
                del self._uses[id(parameter)]
                return None
            use.steps, use.given, use.is_written = self._training.steps, [], False
        return use

    def _get(self, parameter: Any) -> Any:
        data = _DATA.__get__(parameter)
        try:  # `suppress` would double the cost.
            if (use := self._use_of(parameter)) and not data.is_inference():
                use.given.append(data)
                if len(use.given) > _MOST_KEPT:
                    use.is_written |= bool(use.given.pop(0)._version)
        except Exception:
            self._uses.pop(id(parameter), None)
        return data

    def _set(self, parameter: Any, new: Any) -> None:
        """Note new values, and let go of the old memory. A cast or a move is no change."""
        with suppress(Exception):
            if use := self._use_of(parameter):
                use.is_written, use.given, old = use.has_changed(), [], _DATA.__get__(parameter)
                is_alike = (old.dtype, old.device, old.shape) == (new.dtype, new.device, new.shape)
                # Sharding and offloading free a tensor's memory and keep its shape. Reading that would crash.
                is_alike = is_alike and all(each.untyped_storage().nbytes() for each in (old, new))
                if is_alike and not (use.is_written or use.by_optimizer or old.is_set_to(new)):
                    use.was_compared, use.is_written = True, not torch.equal(old, new)
        _DATA.__set__(parameter, new)
