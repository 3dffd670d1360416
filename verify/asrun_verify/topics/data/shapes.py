"""Checks the batch size and the sequence length where only the autograd graph shows them."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from msgspec.structs import replace

from asrun_schema.probe_evidence.data import Loader, ModelInput
from asrun_schema.probe_evidence.tokens import Tokens
from asrun_verify.checks import finality
from asrun_verify.checks.base import Check, Failure, Judged, Outcome
from asrun_verify.checks.requests import amount_of
from asrun_verify.context import probes
from asrun_verify.context.sources import Sources
from asrun_verify.errors import NotApplicable, Unobserved
from asrun_verify.settings.naming.related import PER_DEVICE, SPLITS_A_BATCH
from asrun_verify.topics.length.progress import backward_passes_a_step
from asrun_verify.values.wording import counted


def _inputs(sources: Sources) -> list[ModelInput]:
    if ModelInput.name not in sources.context.record.seen:
        raise NotApplicable("the batches themselves were seen, or the graph shows no shape")
    return probes.every(sources, ModelInput)


class ModelBatches(NamedTuple):
    """The batches that reached the model in the sampled backward passes."""

    inputs: list[ModelInput]
    rows: int
    """The examples in the largest batch."""
    rows_a_step: int
    """The same, over all ranks and all backward passes of a step."""
    readings: list[int]
    """The configured values that would correctly give such batches."""


def _size_may_count_tokens(judged: Judged[ModelBatches]) -> None:
    configured, (inputs, rows, rows_a_step, readings) = amount_of(judged.sources.request), judged.evidence
    length = max(one.length or 1 for one in inputs if one.rows == rows)
    if configured % length == 0 and configured > rows_a_step and configured // length in readings:
        raise Unobserved(f"the model got {rows:,} sequences of {length:,}, and this may count their tokens")


def _rows_may_have_another_cause(judged: Judged[ModelBatches]) -> None:
    if not _rows_are_the_batch(judged.sources, judged.evidence.inputs):
        rows = counted(judged.evidence.rows, "example")
        raise Unobserved(f"the model got batches of up to {rows}, which may have another cause")


def _rows_are_the_batch(sources: Sources, inputs: list[ModelInput]) -> bool:
    """Tell whether nothing but the batch size can have set the number of rows.

    Rows of features may be a whole small set, or be joined by replayed or augmented ones.
    """
    sizes = {one.rows for one in inputs}
    others = (name for name in sources.context.by_name if name != sources.field.name)
    if sources.field.origin == "default" or any(map(SPLITS_A_BATCH.search, others)) or len(sizes) > 2:
        return False
    return all(one.scored and (one.tokens or amount_of(sources.request) % max(sizes) == 0) for one in inputs)


class ModelBatch(Check[ModelBatches], frozen=True):
    """With no DataLoader, the model's first layers worked on batches of the configured size.

    The size may be that of a micro-batch, of a step or of all ranks. Another size contradicts only under a
    plain cross-entropy: a rollout is cut into minibatches, and pairs or views multiply the rows.
    """

    id = "model_batch"
    rules_out = "A function that cuts batches of another size."
    cannot_see = "Steps that were not sampled, and which of two equal axes is the batch."
    next_step = "Check the size that the code which draws a batch uses."
    excuses = (_size_may_count_tokens, _rows_may_have_another_cause)

    def gather(self, sources: Sources) -> ModelBatches:
        amount_of(sources.request)
        setting = sources.field.setting
        has_loader = probes.maybe(sources, Loader) or sources.context.record.trouble(Loader.name)
        if has_loader and setting != "minibatch_size":
            raise NotApplicable("the DataLoader shows the batch size")
        inputs = _inputs(sources)
        rows, ranks = max(one.rows for one in inputs), sources.context.record.world_size
        rows_a_step = rows * ranks * backward_passes_a_step(sources)
        if setting == "total_train_batch_size":
            readings = [rows_a_step]
        elif setting == "minibatch_size" or PER_DEVICE.search(sources.field.name):
            readings = [rows]
        else:
            readings = [rows, rows * ranks, rows_a_step // ranks, rows_a_step]
        return ModelBatches(inputs, rows, rows_a_step, readings)

    def judge(self, request: Any, evidence: ModelBatches) -> Outcome:
        observed = f"batches of {counted(evidence.rows, 'example')} reached the model"
        return Outcome(float(request) in evidence.readings, observed)

    def failures(self, request: Any, evidence: ModelBatches) -> Iterable[Failure]:
        yield Failure("a much larger batch", 2 * max(evidence.readings) + 1, evidence)


def _longest(inputs: list[ModelInput]) -> int:
    return max(one.length or 0 for one in inputs)


def _sequences_may_be_short(judged: Judged[list[ModelInput]]) -> None:
    if (longest := _longest(judged.evidence)) < amount_of(judged.sources.request):
        raise Unobserved(f"the longest sampled sequence that reached the model had {longest:,} tokens")


def _sequences_may_hold_more(judged: Judged[list[ModelInput]]) -> None:
    if not all(one.tokens and one.scored for one in judged.evidence):
        longest = _longest(judged.evidence)
        raise Unobserved(f"the model got sequences of {longest:,}, which may hold more than the text")


class ModelLength(Check[list[ModelInput]], frozen=True):
    """The longest sequence of token ids that reached the model is as long as the limit, give or take the
    one that is only predicted."""

    id = "model_length"
    rules_out = "A block size that never reached the code which cuts the sequences."
    cannot_see = "Steps that were not sampled, and whether shorter sequences were cut or are short."
    next_step = "Check the length that the code which draws a batch uses."
    is_final = finality.always
    excuses = (_sequences_may_be_short, _sequences_may_hold_more)

    def gather(self, sources: Sources) -> list[ModelInput]:
        limit = amount_of(sources.request)
        inputs = [one for one in _inputs(sources) if one.length]
        if not inputs or probes.maybe(sources, Tokens) or limit <= 0:
            raise NotApplicable("the model got no sequences, or the batches show their lengths")
        return inputs

    def judge(self, request: Any, evidence: list[ModelInput]) -> Outcome:
        longest = _longest(evidence)
        return Outcome(abs(longest - float(request)) <= 1, f"sequences of {longest:,} reached the model")

    def failures(self, request: Any, evidence: list[ModelInput]) -> Iterable[Failure]:
        longer = [replace(one, length=2 * (one.length or 0) + 2) for one in evidence]
        yield Failure("sequences twice as long", request, longer)
