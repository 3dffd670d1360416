"""Switches all of torch's dropout off for a while, however it is called."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from asrun.instrument.session import Watcher

_FUNCTIONS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
_RATE_IN_ATTENTION = 4
"""The place of the rate among the arguments of attention."""


class Dropout(Watcher):
    """Stands between torch's dropout functions and their callers.

    Two ways to compute one thing draw different masks, so they can only be compared with none.
    """

    def __init__(self) -> None:
        self.is_off = False

    def install(self) -> None:
        for name in (*_FUNCTIONS, *(f"{name}_" for name in _FUNCTIONS)):
            setattr(torch._VF, name, self._switched(getattr(torch._VF, name), 1, "p"))
        functional = torch.nn.functional
        attention = functional.scaled_dot_product_attention
        functional.scaled_dot_product_attention = self._switched(attention, _RATE_IN_ATTENTION, "dropout_p")

    def _switched(self, function: Callable[..., Any], place: int, keyword: str) -> Callable[..., Any]:
        @functools.wraps(function)
        def switched(*args: Any, **kwargs: Any) -> Any:
            if self.is_off and len(args) > place:
                args = (*args[:place], 0.0, *args[place + 1 :])
            elif self.is_off and keyword in kwargs:
                kwargs[keyword] = 0.0
            return function(*args, **kwargs)

        return switched

    @contextmanager
    def off(self) -> Iterator[None]:
        was_off, self.is_off = self.is_off, True
        try:
            yield
        finally:
            self.is_off = was_off
