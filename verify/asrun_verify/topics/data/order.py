"""Which examples went to which rank and epoch. They are known by digests of their content."""

from collections.abc import Iterable
from itertools import combinations, pairwise
from typing import Any

from asrun_schema.probe_evidence.data import Loader
from asrun_schema.probe_evidence.tokens import Tokens
from asrun_schema.probe_evidence.training import Ability
from asrun_schema.probe_evidence.weights import Weights
from asrun_verify.checks import finality
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.checks.fraction import Fraction, FractionCheck
from asrun_verify.context import probes
from asrun_verify.context.examples import (
    FEWEST_EXAMPLES,
    distinct_examples,
    doubt_named_data,
    examples_by_epoch,
    never_reached,
)
from asrun_verify.context.shards import data_streams, replicas_of
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.values.wording import counted


class RanksDisjoint(FractionCheck, frozen=True):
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

    def gather(self, sources: Sources) -> Fraction:
        record = sources.subject.record
        replicas = replicas_of(record)
        by_replica = {replicas.get(rank, rank): p[0].rows for rank, p in examples_by_epoch(sources).items()}
        firsts = list(by_replica.values())
        if data_streams(record) == 1 or (sources.setting("parallelism_config") and not replicas):
            raise NotApplicable("there is one stream of data")
        weights = record.trouble(Weights.name)
        if len(firsts) < 2 or (weights and not (sources.setting("fsdp") or sources.setting("deepspeed"))):
            raise Unobserved(weights or "only one rank reported its examples")
        if firsts[0] == firsts[1] and len(set(firsts[0])) >= FEWEST_EXAMPLES:
            return Fraction(
                len(firsts[0]),
                len(firsts[0]),
                "examples of a rank were also fed to another, in the same order",
            )
        doubt_named_data(sources)
        drawn = {tuple(found[-1].orders[:1]) for found in probes.by_rank(sources, Loader).values()}
        if len(drawn) == 1 and any(drawn) and not probes.maybe(sources, Tokens):
            sources.gap = "every rank drew the same indices, and augmentation may be all that differs"
        sets = [distinct_examples(rows) for rows in firsts[:16]]
        shared, total = max(
            ((len(a & b), min(len(a), len(b))) for a, b in combinations(sets, 2)), key=lambda p: p[0] / p[1]
        )
        return Fraction(
            shared,
            total,
            "examples of a rank were also fed to another",
            not probes.latest(sources, Loader).once,
        )


class Reshuffled(Check[tuple[bool, int, int]], frozen=True):
    """A loader that shuffles fed each epoch in a new order, and one that was configured to shuffle does."""

    id = "reshuffled"
    rules_out = "A DistributedSampler without `set_epoch`, or a seed that is set again each epoch."
    cannot_see = "Runs of one epoch, streams, and samplers of the script's own."
    next_step = "Call `sampler.set_epoch(epoch)`, and seed once."

    def gather(self, sources: Sources) -> tuple[bool, int, int]:
        loader, asked = probes.latest(sources, Loader), sources.field.setting == "shuffle"
        epochs = [one.rows for one in next(iter(examples_by_epoch(sources).values()))]
        orders = [rows[:64] for rows in epochs if len(set(rows)) >= FEWEST_EXAMPLES]
        same = sum(a[: len(b)] == b[: len(a)] for a, b in pairwise(orders))
        if asked and sources.request and len(orders) < 2 and not loader.shuffles:
            raise Unobserved("there was only one epoch, and asrun does not know whether its sampler shuffles")
        if not asked and not loader.shuffles:
            raise NotApplicable("the loader is not meant to shuffle")
        if len(orders) < 2:
            raise never_reached(sources, "there was only one epoch")
        doubt_named_data(sources)
        if not same and len(loader.orders) > 1 and len(set(loader.orders)) == 1:
            # Random augmentation makes the same examples look new.
            if loader.shuffles:
                return asked, len(loader.orders) - 1, len(loader.orders) - 1
            if len(set(epochs[0]) & set(epochs[1])) < len(set(epochs[1])) / 2:
                raise Unobserved("the sampler kept its order, but the examples changed from epoch to epoch")
        return asked, same, len(orders) - 1

    def judge(self, request: Any, evidence: tuple[bool, int, int]) -> Outcome:
        asked, same, later = evidence
        agrees = (same < later) == (bool(request) or not asked)
        return Outcome(
            agrees, f"{same} of {counted(later, 'later epoch')} in the same order as the previous epoch"
        )

    def failures(self, request: Any, evidence: tuple[bool, int, int]) -> Iterable[Failure]:
        asked, same, later = evidence
        yield Failure("the opposite", request, (asked, later if same < later else 0, later))


class ResumeContinues(Check[Fraction], frozen=True):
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

    def gather(self, sources: Sources) -> Fraction:
        earlier = sources.subject.earlier
        if earlier is None or (sources.field.setting == "resume_from_checkpoint" and not sources.request):
            raise NotApplicable("the launch did not resume from a checkpoint")
        if sources.setting("ignore_data_skip") and sources.field.setting != "ignore_data_skip":
            raise NotApplicable("the data is meant to start over")
        before = Sources(earlier, sources.field)
        passes, loader = next(iter(examples_by_epoch(before).values())), probes.latest(before, Loader)
        done = passes[-1].count * earlier.record.world_size
        length = loader.rows or (passes[0].count * earlier.record.world_size if passes[0].whole else None)
        if (length is None and not loader.streams) or (
            length and done > length - max(loader.fed_sizes, default=0) * earlier.record.world_size
        ):
            raise never_reached(sources, "the checkpoint was taken at the end of an epoch")
        first = next(iter(examples_by_epoch(sources).values()))[0]
        if first.key != passes[-1].key:
            raise Unobserved("the earlier launch was sealed on another machine, or by an earlier release")
        rows = first.rows
        old, new = distinct_examples(passes[-1].rows), set(rows)
        replayed = rows[:FEWEST_EXAMPLES] == passes[-1].rows[:FEWEST_EXAMPLES]
        doubt_named_data(sources)
        began_midway = earlier.earlier is not None and len(passes) == 1
        excused = began_midway or (
            not replayed and (not probes.plan(sources).can(Ability.RESUMES_DATA) or not loader.once)
        )
        return Fraction(
            len(old & new),
            min(len(old), len(new)),
            "examples of the interrupted epoch were fed again",
            excused,
        )

    def judge(self, request: Any, evidence: Fraction) -> Outcome:
        again, total, what, excused, _ = evidence
        observed, restarted = f"{again:,} of {total:,} {what}", again > total / 4
        return Outcome(excused or not restarted, observed, observed if restarted else None)

    def failures(self, request: Any, evidence: Fraction) -> Iterable[Failure]:
        yield Failure("an epoch that started over", request, evidence._replace(flawed=evidence.total))


class DataSkip(ResumeContinues, frozen=True):
    """A resumed launch restarted its epoch if `ignore_data_skip` is set, and went on with it if not."""

    id = "data_skip"
    rules_out = "A resume that treats the data differently from what was configured."

    def gather(self, sources: Sources) -> Fraction:
        if sources.field.origin == "default":
            raise NotApplicable("the check resume_continues covers this")
        return super().gather(sources)._replace(excused=False)

    def judge(self, request: Any, evidence: Fraction) -> Outcome:
        outcome = super().judge(request, evidence)
        return Outcome(outcome.agrees != bool(request), outcome.observed)

    def failures(self, request: Any, evidence: Fraction) -> Iterable[Failure]:
        yield Failure("the opposite setting", not request, evidence)
