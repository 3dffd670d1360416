"""Checks which examples went to which rank and epoch. Examples are known by digests of their content."""

from collections import Counter
from collections.abc import Iterable
from itertools import chain, combinations, pairwise
from typing import Any, NamedTuple

from asrun_schema.probe_evidence.data import Loader
from asrun_schema.probe_evidence.tokens import Tokens
from asrun_schema.probe_evidence.weights import Weights
from asrun_verify.checks import finality
from asrun_verify.checks.base import Check, Failure, Judged, Outcome
from asrun_verify.checks.fraction import CountsFlaws, Fraction
from asrun_verify.context import probes
from asrun_verify.context.examples import (
    FEWEST_EXAMPLES,
    epochs_fed,
    examples_by_epoch,
    never_reached,
    note_unidentified_data,
    require_distinct,
)
from asrun_verify.context.shards import data_streams, replicas_of
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.values.wording import counted

_START_OF_AN_EPOCH = 64
"""The number of examples by which the orders of two epochs are compared."""


class RankExamples(NamedTuple):
    """The examples that each copy of the model was fed in the first epoch."""

    by_replica: list[list[int]]
    draws_once: bool
    """Whether the sampler is known to draw each example once. Under another, ranks may overlap by chance."""

    def are_in_one_order(self) -> bool:
        first, second = self.by_replica[:2]
        return first == second and len(set(first)) >= FEWEST_EXAMPLES

    def largest_overlap(self) -> tuple[int, int]:
        """Return how many examples the two most alike copies share, and how many the smaller of them had."""
        fed = [set(rows) for rows in self.by_replica]
        shared = [example for example, copies in Counter(chain(*fed)).items() if copies > 1]
        # With a bit for each shared example, all pairs of hundreds of ranks can be compared.
        places = {example: place for place, example in enumerate(shared)}
        bits = [(_as_bits([places[each] for each in rows & places.keys()]), len(rows)) for rows in fed]
        overlaps = (((a & b).bit_count(), min(m, n)) for (a, m), (b, n) in combinations(bits, 2))
        return max(overlaps, key=lambda overlap: overlap[0] / max(1, overlap[1]))


def _as_bits(places: list[int]) -> int:
    bits = bytearray(max(places, default=0) // 8 + 1)
    for place in places:
        bits[place // 8] |= 1 << place % 8
    return int.from_bytes(bits, "little")


def _overlap_means_nothing(judged: Judged[RankExamples]) -> None:
    """Abstain if the sampler is unknown or the data repeats itself, unless the ranks had the same order."""
    if not judged.evidence.are_in_one_order():
        probes.latest(judged.sources, Loader)
        for rows in judged.evidence.by_replica:
            require_distinct(rows)


class RanksDisjoint(CountsFlaws[RankExamples], frozen=True):
    """In the first epoch, the ranks were fed different examples, but for those that share one copy of the
    model, as under tensor or context parallelism."""

    id = "ranks_disjoint"
    tolerated = 0.6
    noted = 0.3
    rules_out = "A loader that is not sharded, so that every rank trains on the same examples."
    cannot_see = (
        "Unsharded ranks that shuffle a large set differently, and a model that the script splits by hand."
    )
    next_step = "Give the loader a DistributedSampler, or pass it through `accelerator.prepare`."
    is_final = finality.if_all_flawed
    excuses = doubts = (_overlap_means_nothing,)

    def gather(self, sources: Sources) -> RankExamples:
        record = sources.context.record
        replicas, by_rank = replicas_of(record), examples_by_epoch(sources)
        by_replica = {replicas.get(rank, rank): epochs[0].rows for rank, epochs in by_rank.items()}
        if data_streams(record) == 1 or (sources.setting("parallelism_config") and not replicas):
            raise NotApplicable("there is one stream of data")
        trouble = record.trouble(Weights.name)
        if len(by_replica) < 2 or (trouble and not (sources.setting("fsdp") or sources.setting("deepspeed"))):
            raise Unobserved(trouble or "only one rank reported its examples")
        note_unidentified_data(sources)
        reports = probes.by_rank(sources, Loader) if probes.maybe(sources, Loader) else {}
        loaders = [found[-1] for found in reports.values()]
        drawn = {tuple(loader.orders[:1]) for loader in loaders}
        if len(drawn) == 1 and any(drawn) and not probes.maybe(sources, Tokens):
            sources.gap = "every rank drew the same indices, and augmentation may be all that differs"
        return RankExamples(list(by_replica.values()), bool(loaders) and loaders[0].once)

    def count(self, request: Any, evidence: RankExamples) -> Fraction:
        what = "examples of a rank were also fed to another"
        if evidence.are_in_one_order():
            fed = len(evidence.by_replica[0])
            return Fraction(fed, fed, f"{what}, in the same order")
        return Fraction(*evidence.largest_overlap(), what, not evidence.draws_once)

    def failures(self, request: Any, evidence: RankExamples) -> Iterable[Failure]:
        rows = evidence.by_replica[0]
        yield Failure("ranks with the same examples", request, evidence._replace(by_replica=[rows, rows]))
        reordered = evidence._replace(by_replica=[rows, rows[::-1]])
        yield Failure("ranks with the same examples in different orders", request, reordered)


class EpochOrders(NamedTuple):
    """The examples that the lowest rank was fed in each epoch, and what its sampler drew."""

    epochs: list[list[int]]
    drawn: list[int]
    """A digest of the first indices of each epoch."""
    sampler_shuffles: bool
    is_the_switch: bool
    """Whether the field is the `shuffle` setting itself. For any other field, shuffling is expected."""

    def starts(self) -> list[list[int]]:
        """Return the first examples of each epoch that has enough different ones to show an order."""
        return [rows[:_START_OF_AN_EPOCH] for rows in self.epochs if len(set(rows)) >= FEWEST_EXAMPLES]

    def repeated_starts(self) -> int:
        return sum(first[: len(second)] == second[: len(first)] for first, second in pairwise(self.starts()))

    def only_indices_repeat(self) -> bool:
        """Tell whether the sampler kept its order while the examples look new, as under augmentation."""
        return len(self.drawn) > 1 and len(set(self.drawn)) == 1 and not self.repeated_starts()


def _examples_changed(judged: Judged[EpochOrders]) -> None:
    orders = judged.evidence
    if orders.only_indices_repeat() and not orders.sampler_shuffles:
        first, second = map(set, orders.epochs[:2])
        if len(first & second) < len(second) / 2:
            raise Unobserved("the sampler kept its order, but the examples changed from epoch to epoch")


class Reshuffled(Check[EpochOrders], frozen=True):
    """A loader that shuffles fed each epoch in a new order, and one that was configured to shuffle does."""

    id = "reshuffled"
    rules_out = "A DistributedSampler without `set_epoch`, or a seed that is set again each epoch."
    cannot_see = "Runs of one epoch, streams, and samplers of the script's own."
    next_step = "Call `sampler.set_epoch(epoch)`, and seed once."
    excuses = doubts = (_examples_changed,)

    def gather(self, sources: Sources) -> EpochOrders:
        loader, is_the_switch = probes.latest(sources, Loader), sources.field.setting == "shuffle"
        epochs = [epoch.rows for epoch in epochs_fed(sources)]
        if not is_the_switch and not loader.shuffles:
            raise NotApplicable("the loader is not meant to shuffle")
        orders = EpochOrders(epochs, loader.orders, loader.shuffles, is_the_switch)
        if len(orders.starts()) < 2:
            if sources.request and not loader.shuffles:
                raise Unobserved(
                    "there was only one epoch, and asrun does not know whether its sampler shuffles"
                )
            raise never_reached(sources, "there was only one epoch")
        note_unidentified_data(sources)
        return orders

    def judge(self, request: Any, evidence: EpochOrders) -> Outcome:
        repeated, later = evidence.repeated_starts(), len(evidence.starts()) - 1
        if evidence.sampler_shuffles and evidence.only_indices_repeat():
            repeated = later = len(evidence.drawn) - 1
        return Outcome(
            (repeated < later) == _must_shuffle(request, evidence),
            f"{repeated} of {counted(later, 'later epoch')} in the same order as the previous epoch",
        )

    def failures(self, request: Any, evidence: EpochOrders) -> Iterable[Failure]:
        rows = max(evidence.epochs, key=lambda rows: len(set(rows)))
        if _must_shuffle(request, evidence):
            repeated = evidence._replace(epochs=[rows, rows], drawn=evidence.drawn[:1] * 2)
            yield Failure("the same order in every epoch", request, repeated)
        else:
            shuffled = evidence._replace(epochs=[rows, rows[::-1]], drawn=[0, 1], sampler_shuffles=True)
            yield Failure("a new order in every epoch", request, shuffled)


def _must_shuffle(request: Any, orders: EpochOrders) -> bool:
    return bool(request) or not orders.is_the_switch
