"""Checks the seeds of torch and of the sampler."""

from typing import Any, NamedTuple

from asrun_schema.probe_evidence.base import IN_FORCE
from asrun_schema.probe_evidence.training import Seed
from asrun_verify.checks import finality
from asrun_verify.checks.base import Check, Judged, Outcome
from asrun_verify.checks.excuses import default_was_replaced
from asrun_verify.checks.requests import amount_of
from asrun_verify.context import probes
from asrun_verify.context.directory import first_step
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.values.numbers import number


class RankSeed(NamedTuple):
    rank: int
    seed: Seed


def _generator_was_restored(judged: Judged[list[RankSeed]]) -> None:
    if first_step(judged.sources):
        raise Unobserved("the launch restored its generator from a checkpoint")


def _seed_may_count_trainings(judged: Judged[list[RankSeed]]) -> None:
    """Abstain if the script may have added the number of a fold or a trial to the seed."""
    seed = judged.evidence[0].seed.torch
    if 0 < seed - amount_of(judged.sources.request) <= len(judged.sources.context.siblings):
        raise Unobserved(f"the seed was {seed}, which may count the command's trainings")


def _framework_seeded_again(judged: Judged[list[RankSeed]]) -> None:
    """Abstain if the configured seed was set, and an engine inside the framework then set its own."""
    rank, seed = judged.evidence[0]
    configured = amount_of(judged.sources.request)
    if configured in seed.replaced or configured + rank in seed.replaced:
        raise Unobserved(f"it was set, and the framework itself then seeded torch with {seed.torch}")


class SeedInForce(Check[list[RankSeed]], frozen=True):
    """At the first step, torch's generator had the configured seed, or that seed plus the rank.

    Weights that were drawn before any seed was set, as for a new head or adapter, are a warning. A seed that
    the framework replaces by itself, as colocated vLLM does, is unobserved.
    """

    id = "seed_in_force"
    rules_out = "A seed that was never set, or that other code set again."
    cannot_see = "Python's and numpy's generators, and kernels that are not deterministic."
    next_step = "Set the seed once, first, and look for other calls of `manual_seed`."
    is_final = finality.always
    excuses = (
        _generator_was_restored,
        _seed_may_count_trainings,
        _framework_seeded_again,
        default_was_replaced,
    )

    def gather(self, sources: Sources) -> list[RankSeed]:
        if amount_of(sources.request) < 0:
            raise NotApplicable("a negative seed asks for a random one")
        return [RankSeed(rank, found[0]) for rank, found in probes.by_rank(sources, Seed).items()]

    def judge(self, request: Any, evidence: list[RankSeed]) -> Outcome:
        # A later rank may derive its seed in any way. Only one as large as torch's random ones was never set.
        wrong = [
            seed
            for rank, seed in evidence
            if number(request) not in (seed.torch, seed.torch - rank) and (not rank or seed.torch > 2**32)
        ]
        first = evidence[0].seed
        late = "random numbers were drawn before it was first set, so new weights may not be reproducible"
        return Outcome(not wrong, f"seed {(wrong or [first])[0].torch}", late if first.drew_before else None)


def _generator_may_be_unseen(judged: Judged[Seed]) -> None:
    if judged.evidence.sampler is None and judged.sources.context.record.world_size > 1:
        raise Unobserved("the sampler's generator was not seen")


class DataSeed(Check[Seed], frozen=True):
    """The sampler that shuffles the training data drew from a generator with the configured seed."""

    id = "data_seed"
    rules_out = "A data seed that the sampler ignores."
    cannot_see = "Samplers other than torch's random one and transformers' grouping by length."
    next_step = "Keep accelerate's seedable sampler on, or set `seed`, which the other samplers follow."
    is_final = finality.always
    excuses = (_generator_may_be_unseen,)

    def gather(self, sources: Sources) -> Seed:
        amount_of(sources.request)
        seed = probes.latest(sources, Seed)
        strategies = sources.context.record.seen.get(IN_FORCE + "train_sampling_strategy", [])
        if seed.sampler is None and not any(one.value in ("random", "group_by_length") for one in strategies):
            raise Unobserved("no sampler that asrun knows shuffled the data")
        return seed

    def judge(self, request: Any, evidence: Seed) -> Outcome:
        seed = evidence.torch if evidence.sampler is None else evidence.sampler
        return Outcome(number(request) == seed, f"a sampler that drew from seed {seed}")
