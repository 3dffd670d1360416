"""Defines the checks whose evidence the library takes when the check is made, so that they can report before
the run.
"""

from typing import TypeVar

from asrun_verify.checks.base import Check, Evidence
from asrun_verify.context.sources import Sources
from asrun_verify.errors import Unobserved
from asrun_verify.record.evidence import typed

Kind = TypeVar("Kind")


class EarlyCheck(Check[Evidence], frozen=True):
    """Judges evidence that was taken before the run.

    `evidence` is the name of the observation that holds what was seen, or why nothing was.
    """

    evidence: str

    def taken(self, sources: Sources, kind: type[Kind]) -> Kind:
        value = sources.observations(self.evidence)[-1].value
        if "problem" in value:
            raise Unobserved(value["problem"])
        return typed(value, kind)
