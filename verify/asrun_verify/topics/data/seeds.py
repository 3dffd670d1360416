"""The seeds of torch and of the sampler."""

from typing import Any

from asrun_schema.probe_evidence.base import IN_FORCE
from asrun_schema.probe_evidence.training import Seed
from asrun_verify.checks import finality
from asrun_verify.checks.base import Check, Outcome
from asrun_verify.checks.requests import amount_of, unless_replaced
from asrun_verify.context import probes
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.values.numbers import number


class SeedInForce(Check[list[tuple[int, Seed]]], frozen=True):
    """At the first step, torch's generator had the configured seed, or that seed plus the rank.

    Random numbers that were drawn before any seed was set, as for a new head or adapter, are a warning.
    """

    id = "seed_in_force"
    rules_out = "A seed that was never set, or that other code set again."
    cannot_see = "Python's and numpy's generators, and kernels that are not deterministic."
    next_step = "Set the seed once, first, and look for other calls of `manual_seed`."
    is_final = finality.always

    def gather(self, sources: Sources) -> list[tuple[int, Seed]]:
        if (request := amount_of(sources.request)) < 0:
            raise NotApplicable("a negative seed asks for a random one")
        seeds = [(rank, found[0]) for rank, found in probes.by_rank(sources, Seed).items()]
        if (
            sources.subject.launch
            and sources.subject.launch.first_step
            and not self.judge(sources.request, seeds).agrees
        ):
            raise Unobserved("the launch restored its generator from a checkpoint")
        offset = seeds[0][1].torch - request
        if 0 < offset <= len(sources.subject.siblings):
            raise Unobserved(f"the seed was {seeds[0][1].torch}, which may count the command's trainings")
        return unless_replaced(self, sources, seeds)

    def judge(self, request: Any, evidence: list[tuple[int, Seed]]) -> Outcome:
        wrong = [
            seed
            for rank, seed in evidence
            if number(request) not in (seed.torch, seed.torch - rank) and (not rank or seed.torch > 2**32)
        ]
        late = "random numbers were drawn before it was first set, so new weights may not be reproducible"
        return Outcome(
            not wrong,
            f"seed {(wrong or [evidence[0][1]])[0].torch}",
            late if evidence[0][1].drew_before else None,
        )


class DataSeed(Check[int | None], frozen=True):
    """The sampler that shuffles the training data drew from a generator with the configured seed."""

    id = "data_seed"
    rules_out = "A data seed that the sampler ignores."
    cannot_see = "Samplers other than torch's random one and transformers' grouping by length."
    next_step = "Keep accelerate's seedable sampler on, or set `seed`, which the other samplers follow."
    is_final = finality.always

    def gather(self, sources: Sources) -> int | None:
        request, seed = amount_of(sources.request), probes.latest(sources, Seed)
        order = [
            one.value for one in sources.subject.record.seen.get(IN_FORCE + "train_sampling_strategy", [])
        ]
        if seed.sampler is None and not {"random", "group_by_length"} & set(order):
            raise Unobserved("no sampler that asrun knows shuffled the data")
        if seed.sampler is None and sources.subject.record.world_size > 1 and request != seed.torch:
            raise Unobserved("the sampler's generator was not seen")
        return seed.torch if seed.sampler is None else seed.sampler

    def judge(self, request: Any, evidence: int | None) -> Outcome:
        return Outcome(number(request) == evidence, f"a sampler that drew from seed {evidence}")
