"""Defines the evidence on updates that a script made by hand, with no optimizer."""

from asrun_schema.probe_evidence.base import ProbeEvidence


class AppliedRates(ProbeEvidence):
    """How far a few parameters moved for each unit of their gradient, in the step where that was most."""

    name = "probe.applied_rates"
    rates: list[float]
    """The distinct values among those parameters, by the gradients as the update found them."""
    unedited: list[float] = []
    """By the gradients as the backward pass left them, if the script then changed them in place."""
    held: bool = False
    """Whether the rate stayed the same in another step, whose gradient had another size."""
    plain: bool = True
    """Whether every update so far was plain gradient descent. Steps after one that was not are left out."""
