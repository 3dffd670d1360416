"""The workers that encoded and loaded the examples."""

from collections.abc import Iterable
from itertools import pairwise
from typing import Any

from asrun_schema.probe_evidence.data import CacheHit, Loader, MapShard
from asrun_schema.probe_evidence.sources import PreparedFolder
from asrun_verify.checks import finality
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.checks.fraction import Fraction
from asrun_verify.checks.requests import amount_of, unless_replaced
from asrun_verify.context import probes
from asrun_verify.context.examples import examples_by_epoch
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NeverReached, NotApplicable, Unobserved
from asrun_verify.values.numbers import number
from asrun_verify.values.wording import counted


class EncodeWorkers(Check[int], frozen=True):
    """`datasets.map` cut the examples into the configured number of shards, each for a worker."""

    id = "encode_workers"
    rules_out = "A number of processes that never reached `map`."
    cannot_see = "A cache hit, where no worker runs."
    next_step = "Pass it to `map` as `num_proc`."

    def gather(self, sources: Sources) -> int:
        request = amount_of(sources.request)
        if not probes.maybe(sources, MapShard) and probes.maybe(sources, PreparedFolder):
            raise NeverReached("the run loaded prepared data, and encoded nothing")
        shards = probes.every(sources, MapShard)
        most = 1 + max(shard.shard or 0 for shard in shards)
        if most < request and (probes.maybe(sources, CacheHit) or max(shard.rows for shard in shards) < 2):
            raise Unobserved("examples came from the cache, or were fewer than the workers")
        return most

    def judge(self, request: Any, evidence: int) -> Outcome:
        return Outcome(max(1, float(request)) == evidence, f"up to {counted(evidence, 'shard')} in a map")

    def failures(self, request: Any, evidence: int) -> Iterable[Failure]:
        yield Failure("more workers", evidence + 1, evidence)


class LoaderWorkers(Check[tuple[int, Fraction]], frozen=True):
    """The loader had the configured number of workers, and those of a stream did not each yield the same
    examples."""

    id = "loader_workers"
    rules_out = "An iterable dataset that is not split among its workers."
    cannot_see = (
        "Workers that repeat a stream in different orders, beyond the examples that the record keeps."
    )
    next_step = "Split the stream by `torch.utils.data.get_worker_info()`."
    is_final = finality.if_built_once

    def gather(self, sources: Sources) -> tuple[int, Fraction]:
        loader = probes.latest(sources, Loader)
        rows = (
            next(iter(examples_by_epoch(sources).values()))[0].rows
            if loader.streams and loader.workers > 1
            else []
        )
        size = max(loader.fed_sizes, default=1)
        batches = [tuple(rows[start : start + size]) for start in range(0, len(rows), size)]
        repeats = sum(first == second for first, second in pairwise(batches)) if len(set(rows)) > size else 0
        evidence = loader.workers, Fraction(repeats, len(batches), "batches repeat the previous batch")
        asked = number(sources.request)
        if (asked is None or asked < 0) and not repeats:
            raise NotApplicable("nothing is configured")
        if not repeats and asked != loader.workers and _may_mean_others(sources, loader.workers):
            raise Unobserved(
                f"the loader had {counted(loader.workers, 'worker')}, which may have another cause"
            )
        return evidence if repeats else unless_replaced(self, sources, evidence)

    def judge(self, request: Any, evidence: tuple[int, Fraction]) -> Outcome:
        workers, (repeats, total, what, *_) = evidence
        if repeats > total / 3:
            return Outcome(False, f"{counted(workers, 'worker')}, and {repeats:,} of {total:,} {what}")
        return Outcome(request is None or number(request) == workers, counted(workers, "worker"))


def _may_mean_others(sources: Sources, workers: int) -> bool:
    """Scripts share their workers among the ranks, cap them at the cores, or use them to encode."""
    if "loader" in sources.field.name:
        return False
    encoders = {1 + (shard.shard or 0) for shard in probes.maybe(sources, MapShard)} - {1}
    return 0 < workers < float(sources.request) or sources.request in encoders
