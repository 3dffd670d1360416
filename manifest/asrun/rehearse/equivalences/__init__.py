"""The tests that take the first step again in another way. Each file has an `ID`, and a `plan` of its
trial."""

from typing import Protocol

from asrun.rehearse.equivalences import attention, compiled, kernels, one_batch
from asrun.rehearse.equivalences.variants import Unchanged, Variant


class Equivalence(Protocol):
    """What each test of this folder defines."""

    ID: str

    def plan(self, unchanged: Unchanged) -> Variant: ...


ALL: list[Equivalence] = [attention, kernels, compiled, one_batch]
