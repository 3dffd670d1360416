"""The size of the batches."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from asrun_schema.probe_evidence.data import Loader
from asrun_verify.checks import finality
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.checks.requests import amount_of, unless_replaced
from asrun_verify.context import probes
from asrun_verify.context.directory import directory_of, log_of
from asrun_verify.context.shards import data_streams
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NeverReached, NotApplicable, Unobserved
from asrun_verify.topics.length.progress import micro_batches_a_step, step_limit
from asrun_verify.values.numbers import finite
from asrun_verify.values.plain_data import dig
from asrun_verify.values.wording import counted

# The trainers that draw each example once an epoch, in batches of the configured size.
_PLAIN_BATCHES = ("TrainingArguments", "Seq2SeqTrainingArguments", "SFTConfig", "DPOConfig")
_OTHER_BATCHES = ["auto_find_batch_size", "sample_packing", "parallelism_config", "num_generations"]


class EpochRows(NamedTuple):
    fewest_rows: float
    most_rows: float
    """In an epoch."""
    planned: int
    epochs: float
    others: float
    """The product of the other factors of a step's examples."""


class RowsPerStep(Check[EpochRows], frozen=True):
    """An epoch's examples divided by its steps is the batch size, times accumulation, times devices.

    The examples come from the Trainer's closing summary, which counts them only in a run that is set in
    epochs.
    """

    id = "rows_per_step"
    rules_out = "A data loader or a loop that batches otherwise."
    cannot_see = "Which of the factors is wrong, and two errors that cancel."
    next_step = "Look for a data loader that is built by hand, and count the devices."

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
        batches = EpochRows(rows[0] / epochs, rows[1] / epochs, log.planned, epochs, self._others(sources))
        if request * batches.others < 1:
            raise NotApplicable("a step would hold no example")
        plain = directory.arguments and directory.arguments.fact.kind in _PLAIN_BATCHES
        if not self.judge(request, batches).agrees and (
            not plain or any(map(directory.argument, _OTHER_BATCHES))
        ):
            own = "this trainer may batch its examples in a way of its own"
            raise Unobserved(own if directory.arguments else "no arguments name the trainer and its devices")
        return unless_replaced(self, sources, batches)

    def _others(self, sources: Sources) -> float:
        if sources.field.setting == "total_train_batch_size":
            return 1
        directory = directory_of(sources)
        devices = (
            directory.arguments.fact.devices if directory.arguments else sources.setting("world_size", 1)
        )
        if devices is None:
            raise Unobserved("the arguments do not say how many devices there were")
        if dig(directory.argument("accelerator_config"), "split_batches") or directory.argument(
            "split_batches"
        ):
            devices = 1
        factors = {"per_device_train_batch_size", "gradient_accumulation_steps"} - {sources.field.setting}
        used = (directory.argument(name) or sources.setting(name, 1) for name in factors)
        return math.prod(map(amount_of, (devices, *used)))

    def judge(self, request: Any, evidence: EpochRows) -> Outcome:
        size = float(request) * evidence.others
        fewest, most = math.floor(evidence.fewest_rows / size), math.ceil(evidence.most_rows / size)
        rows, epochs = (evidence.fewest_rows + evidence.most_rows) / 2, evidence.epochs
        agrees = max(1, fewest) * epochs - 1e-6 <= evidence.planned < most * epochs + 1
        return Outcome(
            agrees, f"about {rows:,.0f} examples in {evidence.planned / epochs:,.0f} steps per epoch"
        )


class TrainersBatch(Check[int], frozen=True):
    """The batch size in the Trainer's state is the configured value times some number of devices.

    It is a resolved value, and stands in for training_args.bin where that cannot be read.
    """

    id = "trainers_batch"
    guard = True
    rules_out = "A config whose batch size the Trainer never got."
    cannot_see = "A batch that is a multiple of the configured value, and what the data loader did."
    next_step = "Check that the key has the name that this framework reads, and that nothing overrides it."

    def gather(self, sources: Sources) -> int:
        directory, name = directory_of(sources), sources.field.name
        batch = directory.log.fact.batch if directory.log else None
        for_a_device = "device" in name or "micro" in name
        if directory.arguments or not batch or not for_a_device or amount_of(sources.request) < 1:
            raise NotApplicable(
                "the saved arguments give the batch size, or the key may mean the total batch size"
            )
        if sources.setting("auto_find_batch_size"):
            raise NotApplicable("the Trainer chooses the batch size")
        log_of(sources)  # It cites the file, and refuses one that an earlier launch wrote.
        return batch

    def judge(self, request: Any, evidence: int) -> Outcome:
        return Outcome(evidence % float(request) == 0, f"a train_batch_size of {evidence:,}")


def _total(summary: dict[str, Any], speed: str) -> tuple[float, float] | None:
    """The bounds on a speed times the runtime, which are rounded to three and four decimals."""
    rate, runtime = finite(summary.get(speed)), finite(summary.get("train_runtime"))
    if rate is None or not runtime:
        return None
    return (rate - 0.0005) * (runtime - 0.0001), (rate + 0.0005) * (runtime + 0.0001)


class BatchRows(NamedTuple):
    drawn: int
    readings: list[float]
    """The configured values that would correctly give that many."""


class BatchSize(Check[BatchRows], frozen=True):
    """The loader drew batches of the configured size. With `total`, that is over all ranks and micro-batches.

    Outside Trainer, a key that does not say "per device" may also mean the total.
    """

    id = "batch_size"
    rules_out = "A loader that was built with another size."
    cannot_see = "Batches of varying size, and data too small to fill one."
    next_step = "Check the batch size that reaches the DataLoader."
    is_final = finality.if_built_once

    total: bool = False

    def gather(self, sources: Sources) -> BatchRows:
        request, loader, plan = (
            amount_of(sources.request),
            probes.latest(sources, Loader),
            probes.plan(sources),
        )
        sizes = loader.sizes or loader.fed_sizes
        if not sizes:
            raise Unobserved("the batches hold no tensors to count")
        drawn, ranks = max(sizes), data_streams(sources.subject.record)
        whole: list[float] = (
            [drawn * ranks * micro_batches_a_step(sources)]
            if self.total or "device" not in sources.field.name
            else []
        )
        readings = (
            whole
            if self.total
            else [drawn / (plan.batch_scale or 1), *whole, *(drawn * ranks for _ in whole)]
        )
        if request not in readings:
            if drawn == loader.rows and drawn < request and not self.total:
                raise NeverReached(f"the data has only {counted(drawn, 'example')}, too few to fill a batch")
            if (
                drawn == loader.rows
                or len(sizes) > 2
                or not loader.sizes
                or not loader.alone
                or not loader.fed_sizes
            ):
                raise Unobserved(
                    f"batches held up to {drawn:,} examples, but their size may have another cause"
                )
            if sources.field.origin == "default" or (
                drawn < request and sources.setting("auto_find_batch_size")
            ):
                raise Unobserved(f"the script or the framework chose batches of {drawn:,}")
        return BatchRows(drawn, readings)

    def judge(self, request: Any, evidence: BatchRows) -> Outcome:
        whole = f", {evidence.readings[0]:g} per step" if self.total else ""
        return Outcome(
            float(request) in evidence.readings, f"batches of {counted(evidence.drawn, 'example')}{whole}"
        )

    def failures(self, request: Any, evidence: BatchRows) -> Iterable[Failure]:
        yield Failure("one example more", float(request) + 1, evidence)


class LastBatch(Check[bool], frozen=True):
    """An epoch whose data does not divide into batches ends in a short one, unless that is to be
    dropped."""

    id = "last_batch"
    rules_out = (
        "Examples that are dropped in each epoch without being configured, or kept when they should not be."
    )
    cannot_see = "Several ranks, whose last batches are filled up, and runs that finish no epoch."
    next_step = "Check `drop_last` on the DataLoader."

    def gather(self, sources: Sources) -> bool:
        loader = probes.latest(sources, Loader)
        if not isinstance(sources.request, bool) or sources.field.origin == "default":
            raise NotApplicable("nothing is configured")
        uneven = (
            loader.rows
            and loader.sizes
            and loader.rows % max(loader.sizes)
            and loader.rows > max(loader.sizes)
        )
        if loader.rows and loader.sizes and not loader.rows % max(loader.sizes):
            raise NeverReached("the data divides into whole batches")
        if not uneven or loader.passes < 2 or sources.subject.record.world_size > 1:
            raise Unobserved("no epoch of one rank was seen to end in a short batch, or to drop one")
        return len(loader.sizes) == 1

    def judge(self, request: Any, evidence: bool) -> Outcome:
        return Outcome(request == evidence, "the short batch dropped" if evidence else "the short batch kept")
