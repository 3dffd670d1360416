"""Checks which examples a resumed launch was fed. Examples are known by digests of their content."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from asrun_schema.probe_evidence.data import Loader, Samples
from asrun_schema.probe_evidence.training import Ability
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.context import probes
from asrun_verify.context.examples import (
    FEWEST_EXAMPLES,
    epochs_fed,
    never_reached,
    note_unidentified_data,
    require_distinct,
)
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved


class InterruptedEpoch(NamedTuple):
    """The examples of one epoch that were fed before a checkpoint, and after the resume."""

    before: list[int]
    after: list[int]
    began_midway: bool
    """Whether the earlier launch had itself resumed in this epoch, so that the epoch's start is unknown."""
    keeps_order: bool
    """Whether the framework skips what is done, and the sampler draws each example once."""


def _count_repeats(epoch: InterruptedEpoch) -> tuple[bool, str]:
    """Tell whether the epoch started over, and say how many of its examples were fed again."""
    before, after = set(epoch.before), set(epoch.after)
    again, total = len(before & after), min(len(before), len(after))
    return again > total / 4, f"{again:,} of {total:,} examples of the interrupted epoch were fed again"


def _ended_with_an_epoch(epochs: list[Samples], loader: Loader, ranks: int) -> bool:
    """Tell whether a launch may have stopped at the end of an epoch, to within one batch."""
    length = loader.rows or (epochs[0].count * ranks if epochs[0].whole else None)
    if length is None:
        return not loader.streams
    return length > 0 and epochs[-1].count * ranks > length - max(loader.fed_sizes, default=0) * ranks


class ResumeContinues(Check[InterruptedEpoch], frozen=True):
    """A launch that resumed in the middle of an epoch did not feed that epoch's first examples again.

    With `ignore_data_skip` it is meant to. Outside Trainer, an epoch that begins again in a new order only
    warns.
    """

    id = "resume_continues"
    rules_out = "A resume that starts the data over, or goes on in another order."
    cannot_see = "Examples that were skipped, and examples beyond those that the record keeps."
    next_step = (
        "Keep the data, the batch size and the seed as they were, and let the trainer skip what is done."
    )

    def gather(self, sources: Sources) -> InterruptedEpoch:
        earlier = sources.context.earlier
        if earlier is None or (sources.field.setting == "resume_from_checkpoint" and not sources.request):
            raise NotApplicable("the launch did not resume from a checkpoint")
        if sources.setting("ignore_data_skip") and sources.field.setting != "ignore_data_skip":
            raise NotApplicable("the data is meant to start over")
        earlier_sources = Sources(earlier, sources.field)
        epochs, loader = epochs_fed(earlier_sources), probes.latest(earlier_sources, Loader)
        if _ended_with_an_epoch(epochs, loader, earlier.record.world_size):
            raise never_reached(sources, "the checkpoint was taken at the end of an epoch")
        before, after = epochs[-1], epochs_fed(sources)[0]
        if before.key != after.key:
            raise Unobserved("the earlier launch was sealed on another machine, or by an earlier release")
        require_distinct(before.rows)
        note_unidentified_data(sources)
        return InterruptedEpoch(
            before.rows,
            after.rows,
            began_midway=earlier.earlier is not None and len(epochs) == 1,
            keeps_order=probes.plan(sources).can(Ability.RESUMES_DATA) and loader.once,
        )

    def judge(self, request: Any, evidence: InterruptedEpoch) -> Outcome:
        restarted, observed = _count_repeats(evidence)
        replayed = evidence.after[:FEWEST_EXAMPLES] == evidence.before[:FEWEST_EXAMPLES]
        is_fault = restarted and not evidence.began_midway and (replayed or evidence.keeps_order)
        return Outcome(not is_fault, observed, observed if restarted else None)

    def failures(self, request: Any, evidence: InterruptedEpoch) -> Iterable[Failure]:
        before, fed = evidence.before, len(evidence.after)
        yield Failure("an epoch that started over", request, evidence._replace(after=before[:fed]))
        reordered = evidence._replace(after=before[::-1][:fed])
        yield Failure("an epoch that started over in another order", request, reordered)


class DataSkip(ResumeContinues, frozen=True):
    """A resumed launch restarted its epoch if `ignore_data_skip` is set, and went on with it if not."""

    id = "data_skip"
    rules_out = "A resume that treats the data differently from what was configured."

    def gather(self, sources: Sources) -> InterruptedEpoch:
        if sources.field.origin == "default":
            raise NotApplicable("the check resume_continues covers this")
        return super().gather(sources)

    def judge(self, request: Any, evidence: InterruptedEpoch) -> Outcome:
        restarted, observed = _count_repeats(evidence)
        return Outcome(restarted == bool(request), observed)

    def failures(self, request: Any, evidence: InterruptedEpoch) -> Iterable[Failure]:
        yield Failure("the opposite setting", not request, evidence)
