"""Checks the size of the batches."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from asrun_schema.probe_evidence.data import Loader
from asrun_verify.checks import finality
from asrun_verify.checks.base import Check, Failure, Judged, Outcome
from asrun_verify.checks.excuses import default_was_replaced
from asrun_verify.checks.requests import amount_of
from asrun_verify.context import probes
from asrun_verify.context.directory import directory_of, log_of
from asrun_verify.context.shards import data_streams
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NeverReached, NotApplicable, Unobserved
from asrun_verify.settings.naming.related import NAMES_A_DEVICE, PER_DEVICE
from asrun_verify.topics.length.progress import micro_batches_a_step, step_limit
from asrun_verify.values.numbers import finite
from asrun_verify.values.plain_data import dig
from asrun_verify.values.wording import counted

# The trainers that draw each example once an epoch, in batches of the configured size.
_PLAIN_BATCHES = ("TrainingArguments", "Seq2SeqTrainingArguments", "SFTConfig", "DPOConfig")
_OTHER_BATCHES = ["auto_find_batch_size", "sample_packing", "parallelism_config", "num_generations"]


class EpochRows(NamedTuple):
    """The examples of an epoch, between the bounds that the log's rounding leaves, and the planned steps."""

    fewest_rows: float
    most_rows: float
    planned: int
    epochs: float
    others: float
    """The product of the other factors of a step's examples."""


def _trainer_may_batch_otherwise(judged: Judged[EpochRows]) -> None:
    directory = directory_of(judged.sources)
    if not directory.arguments:
        raise Unobserved("no arguments name the trainer and its devices")
    if directory.arguments.fact.kind not in _PLAIN_BATCHES or any(map(directory.argument, _OTHER_BATCHES)):
        raise Unobserved("this trainer may batch its examples in a way of its own")


class RowsPerStep(Check[EpochRows], frozen=True):
    """An epoch's examples divided by its steps is the batch size, times accumulation, times devices.

    The examples come from the Trainer's closing summary, which counts them only in a run that is set in
    epochs.
    """

    id = "rows_per_step"
    rules_out = "A data loader or a loop that batches otherwise."
    cannot_see = "Which of the factors is wrong, and two errors that cancel."
    next_step = "Look for a data loader that is built by hand, and count the devices."
    excuses = (_trainer_may_batch_otherwise, default_was_replaced)

    def gather(self, sources: Sources) -> EpochRows:
        request, log, directory = amount_of(sources.request), log_of(sources), directory_of(sources)
        epochs = finite(directory.argument("num_train_epochs") or sources.setting("num_train_epochs"))
        if step_limit(sources):
            raise Unobserved(
                "with max_steps, the log's count of examples is computed from the configured batch size"
            )
        summary = log.summary or directory.mapping("train_results.json")
        rows, steps = (_total(summary, f"train_{unit}_per_second") for unit in ("samples", "steps"))
        if not epochs:
            raise Unobserved("no file says whether the run was set in epochs, or in how many")
        if not (rows and steps and log.planned and steps[0] <= log.planned <= steps[1]):
            raise Unobserved("the log has no closing summary that counts the examples of the whole run")
        others = _other_factors(sources)
        if request * others < 1:
            raise NotApplicable("a step would hold no example")
        return EpochRows(rows[0] / epochs, rows[1] / epochs, log.planned, epochs, others)

    def judge(self, request: Any, evidence: EpochRows) -> Outcome:
        size = float(request) * evidence.others
        fewest, most = math.floor(evidence.fewest_rows / size), math.ceil(evidence.most_rows / size)
        rows, epochs = (evidence.fewest_rows + evidence.most_rows) / 2, evidence.epochs
        agrees = max(1, fewest) * epochs - 1e-6 <= evidence.planned < most * epochs + 1
        return Outcome(
            agrees, f"about {rows:,.0f} examples in {evidence.planned / epochs:,.0f} steps per epoch"
        )


def _total(summary: dict[str, Any], speed: str) -> tuple[float, float] | None:
    """Return the bounds on a speed times the runtime, which are rounded to three and four decimals."""
    rate, runtime = finite(summary.get(speed)), finite(summary.get("train_runtime"))
    if rate is None or not runtime:
        return None
    return (rate - 0.0005) * (runtime - 0.0001), (rate + 0.0005) * (runtime + 0.0001)


def _other_factors(sources: Sources) -> float:
    """Multiply the devices, the batch size and the accumulation, leaving out the one that is being judged."""
    if sources.field.setting == "total_train_batch_size":
        return 1
    directory = directory_of(sources)
    devices = directory.arguments.fact.devices if directory.arguments else sources.setting("world_size", 1)
    if devices is None:
        raise Unobserved("the arguments do not say how many devices there were")
    if dig(directory.argument("accelerator_config"), "split_batches") or directory.argument("split_batches"):
        devices = 1
    factors = {"per_device_train_batch_size", "gradient_accumulation_steps"} - {sources.field.setting}
    used = (directory.argument(name) or sources.setting(name, 1) for name in factors)
    return math.prod(map(amount_of, (devices, *used)))


class LoggedBatch(NamedTuple):
    size: int
    """The examples that the Trainer says one process took at a time, over all of its devices."""


class TrainersBatch(Check[LoggedBatch], frozen=True):
    """The batch size in the Trainer's state is the configured value times some number of devices.

    It is a resolved value, and stands in for training_args.bin where that cannot be read.
    """

    id = "trainers_batch"
    guard = True
    rules_out = "A config whose batch size the Trainer never got."
    cannot_see = "A batch that is a multiple of the configured value, and what the data loader did."
    next_step = "Check that the key has the name that this framework reads, and that nothing overrides it."

    def gather(self, sources: Sources) -> LoggedBatch:
        directory, name = directory_of(sources), sources.field.name
        batch = directory.log.fact.batch if directory.log else None
        for_a_device = bool(PER_DEVICE.search(name))
        if directory.arguments or not batch or not for_a_device or amount_of(sources.request) < 1:
            raise NotApplicable(
                "the saved arguments give the batch size, or the key may mean the total batch size"
            )
        if sources.setting("auto_find_batch_size"):
            raise NotApplicable("the Trainer chooses the batch size")
        log_of(sources)  # It cites the file, and refuses one that an earlier launch wrote.
        return LoggedBatch(batch)

    def judge(self, request: Any, evidence: LoggedBatch) -> Outcome:
        return Outcome(evidence.size % float(request) == 0, f"a train_batch_size of {evidence.size:,}")


class BatchRows(NamedTuple):
    """The batches that a loader drew."""

    loader: Loader
    drawn: int
    """The examples in the largest batch."""
    readings: list[float]
    """The configured values that would correctly give that many."""
    is_total: bool
    """Whether the configured value counts all ranks and micro-batches."""


def _data_is_smaller_than_a_batch(judged: Judged[BatchRows]) -> None:
    loader, drawn, _, is_total = judged.evidence
    if drawn == loader.rows and drawn < amount_of(judged.sources.request) and not is_total:
        raise NeverReached(f"the data has only {counted(drawn, 'example')}, too few to fill a batch")


def _size_may_have_another_cause(judged: Judged[BatchRows]) -> None:
    """Abstain unless one loader's sampler drew batches of one size, but for the last, and they were fed."""
    loader, drawn = judged.evidence.loader, judged.evidence.drawn
    is_regular = 0 < len(loader.sizes) <= 2 and loader.alone and loader.fed_sizes
    if drawn == loader.rows or not is_regular:
        raise Unobserved(f"batches held up to {drawn:,} examples, but their size may have another cause")


def _size_was_left_to_choose(judged: Judged[BatchRows]) -> None:
    sources, drawn = judged.sources, judged.evidence.drawn
    was_lowered = drawn < amount_of(sources.request) and sources.setting("auto_find_batch_size")
    if sources.field.origin == "default" or was_lowered:
        raise Unobserved(f"the script or the framework chose batches of {drawn:,}")


class BatchSize(Check[BatchRows], frozen=True):
    """The loader drew batches of the configured size. With `total`, that is over all ranks and micro-batches.

    Outside Trainer, a key that does not say "per device" may also mean the total.
    """

    id = "batch_size"
    rules_out = "A loader that was built with another size."
    cannot_see = "Batches of varying size, and data too small to fill one."
    next_step = "Check the batch size that reaches the DataLoader."
    is_final = finality.if_built_once
    excuses = (_data_is_smaller_than_a_batch, _size_may_have_another_cause, _size_was_left_to_choose)

    total: bool = False

    def gather(self, sources: Sources) -> BatchRows:
        amount_of(sources.request)
        loader, plan = probes.latest(sources, Loader), probes.plan(sources)
        if not (sizes := loader.sizes or loader.fed_sizes):
            raise Unobserved("the batches hold no tensors to count")
        drawn = max(sizes)
        on_all_ranks = drawn * data_streams(sources.context.record)
        readings = [] if self.total else [drawn / (plan.batch_scale or 1)]
        if self.total:
            readings.append(on_all_ranks * micro_batches_a_step(sources))
        elif not NAMES_A_DEVICE.search(sources.field.name):
            readings += [on_all_ranks * micro_batches_a_step(sources), on_all_ranks]
        return BatchRows(loader, drawn, readings, self.total)

    def judge(self, request: Any, evidence: BatchRows) -> Outcome:
        whole = f", {evidence.readings[0]:g} per step" if self.total else ""
        return Outcome(
            float(request) in evidence.readings, f"batches of {counted(evidence.drawn, 'example')}{whole}"
        )

    def failures(self, request: Any, evidence: BatchRows) -> Iterable[Failure]:
        yield Failure("one example more", float(request) + 1, evidence)


class LastBatch(Check[Loader], frozen=True):
    """An epoch whose data does not divide into batches ends in a short one, unless that is to be
    dropped."""

    id = "last_batch"
    rules_out = (
        "Examples that are dropped in each epoch without being configured, or kept when they should not be."
    )
    cannot_see = "Several ranks, whose last batches are filled up, and runs that finish no epoch."
    next_step = "Check `drop_last` on the DataLoader."

    def gather(self, sources: Sources) -> Loader:
        loader = probes.latest(sources, Loader)
        if not isinstance(sources.request, bool) or sources.field.origin == "default":
            raise NotApplicable("nothing is configured")
        rows, size = loader.rows or 0, max(loader.sizes, default=0)
        if rows and size and not rows % size:
            raise NeverReached("the data divides into whole batches")
        if not 0 < size < rows or loader.passes < 2 or sources.context.record.world_size > 1:
            raise Unobserved("no epoch of one rank was seen to end in a short batch, or to drop one")
        return loader

    def judge(self, request: Any, evidence: Loader) -> Outcome:
        dropped = len(evidence.sizes) == 1
        return Outcome(request == dropped, "the short batch dropped" if dropped else "the short batch kept")
