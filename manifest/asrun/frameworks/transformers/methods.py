"""Watches methods on one trainer, so that a subclass that never calls its parent's is seen too."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from asrun.instrument.patch import Watch, watched


@contextmanager
def watching(trainer: Any, probes: Mapping[str, tuple[Callable[..., Watch | None], str]]) -> Iterator[None]:
    """`probes` has, by method, the probe and the names of its evidence."""
    own = vars(trainer)
    earlier = {name: own.get(name) for name in probes}
    own.update({name: watched(getattr(trainer, name), *probe) for name, probe in probes.items()})
    try:
        yield
    finally:
        for name, method in earlier.items():
            own.update({name: method}) if method else own.pop(name, None)
