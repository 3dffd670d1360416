"""The turns of the first texts that were fed."""

from asrun_schema.probe_evidence.tokens import Turns
from asrun_verify.context import probes
from asrun_verify.context.sources import Sources


def turns_fed(sources: Sources) -> Turns:
    """Raises `Unobserved`."""
    reports = probes.every(sources, Turns)
    return Turns(*(sum(getattr(each, name) for each in reports) for name in Turns.__struct_fields__))


def has_turns(sources: Sources) -> bool:
    """Whether most texts are conversations whose turns could be told apart."""
    reports = probes.maybe(sources, Turns)
    texts, answered = sum(each.texts for each in reports), sum(each.with_answer for each in reports)
    return any(each.turns for each in reports) and answered > texts / 2
