"""Watches methods on one trainer, so that a subclass that never calls its parent's is seen too."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from asrun.instrument.patch import Watch, watched
from asrun_schema.probe_evidence.base import EvidenceKind

MethodProbe = tuple[Callable[..., Watch | None], Sequence[EvidenceKind]]
"""What watches a method, and the evidence that is lost if it fails."""


@contextmanager
def watching(trainer: Any, probes: Mapping[str, MethodProbe]) -> Iterator[None]:
    """Watch the trainer's methods of these names until the block ends."""
    own = vars(trainer)
    earlier = {name: own.get(name) for name in probes}
    own.update(
        {name: watched(getattr(trainer, name), probe, *kinds) for name, (probe, kinds) in probes.items()}
    )
    try:
        yield
    finally:
        for name, method in earlier.items():
            own.update({name: method}) if method else own.pop(name, None)
