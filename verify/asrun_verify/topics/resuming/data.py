"""Checks which examples a resumed launch was fed. Examples are known by digests of their content."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from asrun_schema.probe_evidence.data import Loader, Samples
from asrun_schema.probe_evidence.training import Ability
from asrun_verify.checks.base import Check, Failure, Judged, Outcome
from asrun_verify.context import probes, resumes
from asrun_verify.context.examples import (
    FEWEST_EXAMPLES,
    epochs_fed,
    never_reached,
    note_unidentified_data,
    require_distinct,
)
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved

_START_OF_AN_EPOCH = 64


class DataAroundResume(NamedTuple):
    """The examples that were fed before a checkpoint, and in the first epoch after the resume."""

    before: list[int]
    """Those of the interrupted epoch. If the checkpoint came at the end of one, those of that epoch."""
    after: list[int]
    is_midway: bool
    draws_once: bool
    """Whether the sampler draws each example once in an epoch, and the epoch is known to have had more."""
    earlier_orders: Sequence[list[int]] = ()
    """The first examples of each earlier epoch, if each is meant to have an order of its own."""
    repeats_indices: bool = False
    """Whether the sampler drew an earlier epoch's indices again, which augmentation does not hide."""
    surplus: int = 0
    """By how many examples the two parts of the interrupted epoch are more than one epoch, or fewer."""
    promises_order: bool = True
    """Whether a framework undertook to go on with the data, in a run that had not finished."""


def _begins_alike(first: list[int], second: list[int]) -> bool:
    count = min(len(first), len(second), _START_OF_AN_EPOCH)
    return len(set(first[:count])) >= FEWEST_EXAMPLES and first[:count] == second[:count]


def _count_repeats(epoch: DataAroundResume) -> tuple[bool, str]:
    """Tell whether the epoch started over, and say how many of its examples were fed again."""
    before, after = set(epoch.before), set(epoch.after)
    again, total = len(before & after), min(len(before), len(after))
    return again > total / 4, f"{again:,} of {total:,} examples of the interrupted epoch were fed again"


def _ended_with_an_epoch(epochs: list[Samples], loader: Loader, ranks: int) -> bool:
    """Tell whether a launch may have stopped at the end of an epoch, where its checkpoint was not seen."""
    length = loader.rows or (epochs[0].count * ranks if epochs[0].whole else None)
    if length is None:
        return not loader.streams
    return length > 0 and epochs[-1].count * ranks > length - max(loader.fed_sizes, default=0) * ranks


def _earlier_orders(sources: Sources, loader: Loader) -> list[list[int]]:
    """List how each earlier epoch began, or none if the data is meant to keep one order."""
    launches = resumes.launches(sources.context)[:-1]
    orders = [epoch.rows for each in launches for epoch in epochs_fed(Sources(each, sources.field))]
    if len(orders) > 1:  # What the loop did says more than the kind of its sampler.
        return [] if _begins_alike(*orders[:2]) else orders
    return orders if loader.shuffles else []


def _repeats_indices(sources: Sources, earlier: Loader) -> bool:
    own = probes.latest(sources, Loader)
    skipped_none = (
        0 < len(own.orders) == own.passes
    )  # A loop may draw the epochs that are done, and drop them.
    is_shuffled = earlier.shuffles and len(set(earlier.orders)) == len(earlier.orders)
    return skipped_none and is_shuffled and own.orders[0] in earlier.orders[: earlier.passes]


def _surplus(sources: Sources, done: int, after: Samples, size: int | None) -> int:
    """Count the examples by which the interrupted epoch came out too long or too short, beyond one batch."""
    if not size or probes.plan(sources).can(Ability.RESUMES_DATA):
        return 0
    surplus = done + after.count * sources.context.record.world_size - size
    is_off = abs(surplus) > resumes.largest_batch(sources.context) and (surplus > 0 or after.whole)
    return surplus if is_off else 0


def _order_cannot_repeat(judged: Judged[DataAroundResume]) -> None:
    if not (judged.evidence.is_midway or judged.evidence.earlier_orders):
        raise never_reached(judged.sources, "the checkpoint was taken at the end of an epoch")


def _order_was_repeated(judged: Judged[DataAroundResume]) -> None:
    if judged.outcome.warning and not judged.evidence.is_midway:
        judged.sources.gap = "that epoch may still have fed each example once"


class ResumeContinues(Check[DataAroundResume], frozen=True):
    """A launch that resumed in the middle of an epoch fed the rest of that epoch, and not its start again.
    One that resumed at the end of an epoch did not repeat an earlier one's order, if the data is shuffled.

    With `ignore_data_skip` the epoch is meant to start over. A stream or a sampler that may draw an example
    twice only warns if it begins again in a new order. So does a whole epoch in an earlier one's order, which
    still feeds each example once, unless the framework undertakes to go on with the data.
    """

    id = "resume_continues"
    rules_out = (
        "A resume that starts the data over, goes on in another order, or shuffles as in the first epoch."
    )
    cannot_see = "Batches that come from no DataLoader, and examples beyond those that the record keeps."
    next_step = (
        "Seed each epoch's order by its number, and skip the batches that are done. "
        "Keep the data, the batch size and the seed as they were."
    )
    doubts = (_order_cannot_repeat, _order_was_repeated)

    def gather(self, sources: Sources) -> DataAroundResume:
        context, earlier = sources.context, sources.context.earlier
        if earlier is None or (sources.field.setting == "resume_from_checkpoint" and not sources.request):
            raise NotApplicable("the launch did not resume from a checkpoint")
        if sources.field.setting == "train_data" and "resume.data" in context.by_name:
            raise NotApplicable("the resume has a field of its own")
        if sources.setting("ignore_data_skip") and sources.field.setting != "ignore_data_skip":
            raise NotApplicable("the data is meant to start over")
        earlier_sources = Sources(earlier, sources.field)
        epochs, loader = epochs_fed(earlier_sources), probes.latest(earlier_sources, Loader)
        before, after = epochs[-1], epochs_fed(sources)[0]
        if before.key != after.key:
            raise Unobserved("the earlier launch was sealed on another machine, or by an earlier release")
        note_unidentified_data(sources)
        position, size = resumes.starting_position(context), resumes.epoch_size(context)
        if (
            not position.examples
            if position
            else _ended_with_an_epoch(epochs, loader, earlier.record.world_size)
        ):
            orders, repeats = _earlier_orders(sources, loader), _repeats_indices(sources, loader)
            promised = probes.plan(sources).can(Ability.RESUMES_DATA)
            promised = promised and not resumes.extends_a_finished_run(context)
            return DataAroundResume(before.rows, after.rows, False, False, orders, repeats, 0, promised)
        rows = _of_the_open_epoch(earlier_sources)
        require_distinct(rows)
        # A loop that breaks off each epoch after some batches may have been at its end.
        may_be_whole = position and not size and before.count == after.count and set(rows) & set(after.rows)
        is_sure = probes.plan(sources).can(Ability.RESUMES_DATA) or not (may_be_whole or loader.streams)
        once = loader.once and is_sure
        surplus = _surplus(sources, position.examples, after, size or loader.rows) if position and once else 0
        return DataAroundResume(rows, after.rows, True, once, surplus=surplus)

    def judge(self, request: Any, evidence: DataAroundResume) -> Outcome:
        if not evidence.is_midway:
            orders = enumerate(evidence.earlier_orders, 1)
            repeated = next(
                (f"epoch {n:,}" for n, rows in orders if _begins_alike(rows, evidence.after)), None
            )
            if not (repeated or evidence.repeats_indices):
                return Outcome(True, "a new order in the first epoch after the resume")
            observed = f"the first epoch after the resume had the order of {repeated or 'an earlier one'}"
            return Outcome(
                not evidence.promises_order, observed, None if evidence.promises_order else observed
            )
        restarted, observed = _count_repeats(evidence)
        if evidence.surplus and not restarted:
            more = "more" if evidence.surplus > 0 else "fewer"
            return Outcome(
                False, f"the interrupted epoch had {abs(evidence.surplus):,} examples {more} than one"
            )
        replayed = evidence.after[:FEWEST_EXAMPLES] == evidence.before[:FEWEST_EXAMPLES]
        is_fault = restarted and (replayed or evidence.draws_once)
        return Outcome(not is_fault, observed, observed if restarted else None)

    def failures(self, request: Any, evidence: DataAroundResume) -> Iterable[Failure]:
        before, fed = evidence.before, len(evidence.after)
        if not evidence.is_midway:
            again = evidence._replace(after=evidence.earlier_orders[0][:fed], promises_order=True)
            yield Failure("the order of the first epoch again", request, again)
            return
        yield Failure("an epoch that started over", request, evidence._replace(after=before[:fed]))
        reordered = evidence._replace(after=before[::-1][:fed])
        yield Failure("an epoch that started over in another order", request, reordered)


def _of_the_open_epoch(sources: Sources) -> list[int]:
    """Return the examples of a launch's last epoch, with those of earlier launches that ended in it too."""
    epochs, context = epochs_fed(sources), sources.context
    began = resumes.starting_position(context) if len(epochs) == 1 else None
    if context.earlier and began and began.examples:
        return _of_the_open_epoch(Sources(context.earlier, sources.field)) + epochs[0].rows
    return epochs[-1].rows


class DataSkip(ResumeContinues, frozen=True):
    """A resumed launch restarted its epoch if `ignore_data_skip` is set, and went on with it if not."""

    id = "data_skip"
    rules_out = "A resume that treats the data differently from what was configured."

    def gather(self, sources: Sources) -> DataAroundResume:
        if sources.field.origin == "default":
            raise NotApplicable("the check resume_continues covers this")
        if not (found := super().gather(sources)).is_midway:
            raise never_reached(sources, "the checkpoint was taken at the end of an epoch")
        return found

    def judge(self, request: Any, evidence: DataAroundResume) -> Outcome:
        restarted, observed = _count_repeats(evidence)
        return Outcome(restarted == bool(request), observed)

    def failures(self, request: Any, evidence: DataAroundResume) -> Iterable[Failure]:
        yield Failure("the opposite setting", not request, evidence)
