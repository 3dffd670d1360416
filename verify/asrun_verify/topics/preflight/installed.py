"""Configured names compared with the code that is installed, before anything calls it."""

from collections.abc import Iterable
from typing import Any

import msgspec

from asrun_verify.checks.base import Failure, Outcome
from asrun_verify.checks.early import EarlyCheck
from asrun_verify.context.sources import Sources
from asrun_verify.errors import Unobserved
from asrun_verify.values.wording import listed, shown

_MISSPELT = "no such name"


class Parameters(msgspec.Struct, frozen=True):
    """The parameters of an installed callable."""

    of: str
    names: list[str]
    swallows: str | None
    """The name of its `**kwargs`."""


class Members(msgspec.Struct, frozen=True):
    """The attributes of an installed class."""

    of: str
    ancestry: list[str]
    provided: dict[str, int]
    """For each attribute, the index in `ancestry` of the class that Python would take it from."""
    hollow: dict[str, str]
    """Attributes that are there and provide nothing, each with what it is instead."""


def _names(request: Any) -> list[str]:
    names = [request] if isinstance(request, str) else request
    if not isinstance(names, (dict, list)) or not names or not all(isinstance(n, str) for n in names):
        raise Unobserved(f"the configured value holds no names to look for: {shown(request)}")
    return list(names)


def _with_nearest(name: str, known: Iterable[str]) -> str:
    import difflib

    near = difflib.get_close_matches(name, list(known), 1, 0.55)
    return f"{name} (nearest: {near[0]})" if near else name


class Signature(EarlyCheck[Parameters], frozen=True):
    """Every key of the configured value names a parameter of the installed callable.

    A `**kwargs` would swallow any name, so the pair is inert. Name the callables that it forwards to,
    or set `named` to accept only the parameters that are spelt out.
    """

    id = "signature"
    rules_out = "An argument that was misspelt, renamed or removed, however sensible its value."
    cannot_see = "Whether the callable acts on the value, or accepts it."
    next_step = "Use the name that the installed release has, or install the release that has this one."

    named: bool = False

    def gather(self, sources: Sources) -> Parameters:
        return self.taken(sources, Parameters)

    def judge(self, request: Any, evidence: Parameters) -> Outcome:
        names = _names(request)
        unknown = [_with_nearest(name, evidence.names) for name in names if name not in evidence.names]
        if not unknown:
            return Outcome(True, f"{evidence.of} has a parameter for each name")
        lacks = f"{evidence.of} has no parameter {listed(unknown, 8)}"
        if evidence.swallows and not self.named:
            return Outcome(True, f"{lacks}, and takes it into **{evidence.swallows}")
        return Outcome(False, lacks)

    def failures(self, request: Any, evidence: Parameters) -> Iterable[Failure]:
        yield Failure(f"any name at all, since **{evidence.swallows} swallows it", [_MISSPELT], evidence)


class Capability(EarlyCheck[Members], frozen=True):
    """A class provides each configured attribute, itself or by inheritance, in the named interpreter.

    An attribute that is abstract, `None`, `False`, a protocol's stub, or a method that only raises does
    not count, and neither does one that `__getattr__` would make up.
    """

    id = "capability"
    rules_out = "Training something that the serving engine's model class cannot load."
    cannot_see = "Whether the method works, and attributes that only an instance has."
    next_step = "Serve with a release whose class has it, or train something that this one can load."

    def gather(self, sources: Sources) -> Members:
        return self.taken(sources, Members)

    def judge(self, request: Any, evidence: Members) -> Outcome:
        names = _names(request)
        if lacking := [name for name in names if name not in evidence.provided]:
            causes = [
                f"{name} ({evidence.hollow[name]})"
                if name in evidence.hollow
                else _with_nearest(name, evidence.provided)
                for name in lacking
            ]
            ancestry = listed(evidence.ancestry, 8)
            return Outcome(False, f"{evidence.of} does not provide {listed(causes)}; looked in {ancestry}")
        found = (f"{name} from {evidence.ancestry[evidence.provided[name]]}" for name in names)
        return Outcome(True, f"{evidence.of} has {listed(found)}")

    def failures(self, request: Any, evidence: Members) -> Iterable[Failure]:
        yield Failure("an attribute that it lacks", [_MISSPELT], evidence)
