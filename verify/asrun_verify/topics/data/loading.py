"""Checks the workers that encoded and loaded the examples."""

from collections.abc import Iterable
from itertools import pairwise
from typing import Any, NamedTuple

from asrun_schema.probe_evidence.data import CacheHit, Loader, MapShard
from asrun_schema.probe_evidence.sources import PreparedFolder
from asrun_verify.checks import finality
from asrun_verify.checks.base import Check, Failure, Judged, Outcome
from asrun_verify.checks.excuses import default_was_replaced
from asrun_verify.checks.requests import amount_of
from asrun_verify.context import probes
from asrun_verify.context.examples import epochs_fed
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NeverReached, NotApplicable, Unobserved
from asrun_verify.settings.naming.related import OF_THE_LOADER
from asrun_verify.values.numbers import number
from asrun_verify.values.wording import counted


def _most_shards(shards: list[MapShard]) -> int:
    return 1 + max(shard.shard or 0 for shard in shards)


def _too_little_to_encode(judged: Judged[list[MapShard]]) -> None:
    sources, shards = judged.sources, judged.evidence
    if _most_shards(shards) > amount_of(sources.request):
        return
    if probes.maybe(sources, CacheHit) or max(shard.rows for shard in shards) < 2:
        raise Unobserved("examples came from the cache, or were fewer than the workers")


class EncodeWorkers(Check[list[MapShard]], frozen=True):
    """`datasets.map` cut the examples into the configured number of shards, each for a worker."""

    id = "encode_workers"
    rules_out = "A number of processes that never reached `map`."
    cannot_see = "A cache hit, where no worker runs."
    next_step = "Pass it to `map` as `num_proc`."
    excuses = (_too_little_to_encode,)

    def gather(self, sources: Sources) -> list[MapShard]:
        amount_of(sources.request)
        if not probes.maybe(sources, MapShard) and probes.maybe(sources, PreparedFolder):
            raise NeverReached("the run loaded prepared data, and encoded nothing")
        return probes.every(sources, MapShard)

    def judge(self, request: Any, evidence: list[MapShard]) -> Outcome:
        most = _most_shards(evidence)
        return Outcome(max(1, float(request)) == most, f"up to {counted(most, 'shard')} in a map")

    def failures(self, request: Any, evidence: list[MapShard]) -> Iterable[Failure]:
        yield Failure("more workers", _most_shards(evidence) + 1, evidence)


class WorkerOutput(NamedTuple):
    """A loader's workers and, where several of them read a stream, the examples of its first epoch."""

    workers: int
    rows: list[int]
    batch_size: int

    def describe_repeats(self) -> str | None:
        """Say how many batches repeat the one before, if that is so many that the stream was not split."""
        rows, size = self.rows, self.batch_size
        if len(set(rows)) <= size:
            return None
        batches = [rows[start : start + size] for start in range(0, len(rows), size)]
        repeats = sum(first == second for first, second in pairwise(batches))
        if repeats <= len(batches) / 3:
            return None
        return f"{repeats:,} of {len(batches):,} batches repeat the previous batch"


def _no_number_is_configured(judged: Judged[WorkerOutput]) -> None:
    configured = number(judged.sources.request)
    if (configured is None or configured < 0) and not judged.evidence.describe_repeats():
        raise NotApplicable("nothing is configured")


def _number_may_be_adapted(judged: Judged[WorkerOutput]) -> None:
    """Abstain where the script may share its workers among the ranks, cap them at the cores, use them to
    encode, or replace a default. None of these excuses a stream that is repeated.
    """
    sources, workers = judged.sources, judged.evidence.workers
    if judged.evidence.describe_repeats():
        return
    if not OF_THE_LOADER.search(sources.field.name):
        encoders = {1 + (shard.shard or 0) for shard in probes.maybe(sources, MapShard)} - {1}
        if 0 < workers < float(sources.request) or sources.request in encoders:
            raise Unobserved(f"the loader had {counted(workers, 'worker')}, which may have another cause")
    default_was_replaced(judged)


class LoaderWorkers(Check[WorkerOutput], frozen=True):
    """The loader had the configured number of workers, and those of a stream did not each yield the same
    examples."""

    id = "loader_workers"
    rules_out = "A number that never reached the loader, and a stream that is not split among its workers."
    cannot_see = (
        "Workers that repeat a stream in different orders, beyond the examples that the record keeps."
    )
    next_step = "Pass the configured number to the DataLoader, as `num_workers`."
    is_final = finality.if_built_once
    excuses = (_no_number_is_configured, _number_may_be_adapted)
    doubts = (_no_number_is_configured,)

    def gather(self, sources: Sources) -> WorkerOutput:
        loader = probes.latest(sources, Loader)
        rows = epochs_fed(sources)[0].rows if loader.streams and loader.workers > 1 else []
        return WorkerOutput(loader.workers, rows, max(loader.fed_sizes, default=1))

    def judge(self, request: Any, evidence: WorkerOutput) -> Outcome:
        workers = counted(evidence.workers, "worker")
        if repeats := evidence.describe_repeats():
            return Outcome(False, f"{workers}, and {repeats}")
        return Outcome(request is None or number(request) == evidence.workers, workers)

    def advice(self, evidence: WorkerOutput) -> str | None:
        return (
            "Split the stream by `torch.utils.data.get_worker_info()`."
            if evidence.describe_repeats()
            else None
        )
