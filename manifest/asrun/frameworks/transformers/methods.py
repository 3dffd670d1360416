"""Watches methods on one trainer, so that a subclass that never calls its parent's is seen too."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from asrun.instrument.patch import Watch, watched
from asrun_schema.probe_evidence.base import EvidenceKind


class MethodProbe(NamedTuple):
    """Holds what watches a method, and the evidence that is lost if it fails."""

    watch: Callable[..., Watch | None]
    evidence: Sequence[EvidenceKind]


@contextmanager
def watching(trainer: Any, probes: Mapping[str, MethodProbe]) -> Iterator[None]:
    """Watch the trainer's methods of these names until the block ends."""
    own = vars(trainer)
    earlier = {name: own.get(name) for name in probes}
    own.update(
        {
            name: watched(getattr(trainer, name), probe.watch, *probe.evidence)
            for name, probe in probes.items()
        }
    )
    try:
        yield
    finally:
        for name, method in earlier.items():
            own.update({name: method}) if method else own.pop(name, None)
