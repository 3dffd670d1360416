"""Batch size and sequence length, where only the autograd graph shows them."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from asrun_schema.probe_evidence.data import Loader, ModelInput
from asrun_schema.probe_evidence.tokens import Tokens
from asrun_verify.checks import finality
from asrun_verify.checks.base import Check, Failure, Outcome
from asrun_verify.checks.requests import amount_of
from asrun_verify.context import probes
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.topics.length.progress import backward_passes_a_step
from asrun_verify.values.wording import counted

_SPLITS_A_BATCH = re.compile(r"mini_?batch|micro_?batch|chunk|rollout")


def _inputs(sources: Sources) -> list[ModelInput]:
    if ModelInput.name not in sources.subject.record.seen:
        raise NotApplicable("the batches themselves were seen, or the graph shows no shape")
    return probes.every(sources, ModelInput)


class FedRows(NamedTuple):
    rows: int
    readings: list[int]
    """The configured values that would correctly give that many."""


class ModelBatch(Check[FedRows], frozen=True):
    """With no DataLoader, the model's first layers worked on batches of the configured size.

    The size may be that of a micro-batch, of a step or of all ranks. Another size contradicts only under a
    plain cross-entropy: a rollout is cut into minibatches, and pairs or views multiply the rows.
    """

    id = "model_batch"
    rules_out = "A function that cuts batches of another size."
    cannot_see = "Steps that were not sampled, and which of two equal axes is the batch."
    next_step = "Check the size that the code which draws a batch uses."

    def gather(self, sources: Sources) -> FedRows:
        request, setting = amount_of(sources.request), sources.field.setting
        has_loader = probes.maybe(sources, Loader) or sources.subject.record.trouble(Loader.name)
        if has_loader and setting != "minibatch_size":
            raise NotApplicable("the DataLoader shows the batch size")
        inputs = _inputs(sources)
        rows, ranks = max(one.rows for one in inputs), sources.subject.record.world_size
        whole = rows * ranks * backward_passes_a_step(sources)
        per_device = setting == "minibatch_size" or re.search("device|micro", sources.field.name)
        readings = [rows] if per_device else [rows, rows * ranks, whole // ranks, whole]
        readings = [whole] if setting == "total_train_batch_size" else readings
        length = max(one.length or 1 for one in inputs if one.rows == rows)
        if request % length == 0 and request > whole and request // length in readings:
            raise Unobserved(
                f"the model got {rows:,} sequences of {length:,}, and this may count their tokens"
            )
        if request not in readings and not _leaves_no_doubt(sources, inputs, request):
            raise Unobserved(
                f"the model got batches of up to {counted(rows, 'example')}, which may have another cause"
            )
        return FedRows(rows, readings)

    def judge(self, request: Any, evidence: FedRows) -> Outcome:
        return Outcome(
            float(request) in evidence.readings,
            f"batches of {counted(evidence.rows, 'example')} reached the model",
        )

    def failures(self, request: Any, evidence: FedRows) -> Iterable[Failure]:
        yield Failure("a much larger batch", 2 * max(evidence.readings) + 1, evidence)


def _leaves_no_doubt(sources: Sources, inputs: list[ModelInput], request: float) -> bool:
    """Rows of features may be a whole small set, or be joined by replayed or augmented ones."""
    sizes = {one.rows for one in inputs}
    others = (name for name in sources.subject.by_name if name != sources.field.name)
    if sources.field.origin == "default" or any(map(_SPLITS_A_BATCH.search, others)) or len(sizes) > 2:
        return False
    return all(one.scored and (one.tokens or request % max(sizes) == 0) for one in inputs)


class ModelLength(Check[int], frozen=True):
    """The longest sequence of token ids that reached the model is as long as the limit, give or take the
    one that is only predicted."""

    id = "model_length"
    rules_out = "A block size that never reached the code which cuts the sequences."
    cannot_see = "Steps that were not sampled, and whether shorter sequences were cut or are short."
    next_step = "Check the length that the code which draws a batch uses."
    is_final = finality.always

    def gather(self, sources: Sources) -> int:
        limit = amount_of(sources.request)
        inputs = [one for one in _inputs(sources) if one.length]
        if not inputs or probes.maybe(sources, Tokens) or limit <= 0:
            raise NotApplicable("the model got no sequences, or the batches show their lengths")
        longest = max(one.length or 0 for one in inputs)
        if longest < limit - 1:
            raise Unobserved(f"the longest sampled sequence that reached the model had {longest:,} tokens")
        if longest > limit + 1 and not all(one.tokens and one.scored for one in inputs):
            raise Unobserved(f"the model got sequences of {longest:,}, which may hold more than the text")
        return longest

    def judge(self, request: Any, evidence: int) -> Outcome:
        return Outcome(abs(evidence - float(request)) <= 1, f"sequences of {evidence:,} reached the model")

    def failures(self, request: Any, evidence: int) -> Iterable[Failure]:
        yield Failure("sequences twice as long", request, 2 * evidence + 2)
