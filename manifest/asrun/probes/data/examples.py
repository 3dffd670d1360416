"""Records which examples were trained on and evaluated, as digests, and in what batches they came."""

import hashlib
from collections import Counter
from itertools import groupby

from asrun.instrument.batches import Batch, EvaluationBatches, digests_of
from asrun.instrument.evidence import emit, evidence_missing, record_effective
from asrun.instrument.probe import Moment, Probe, TrainingState
from asrun.instrument.session import SESSION
from asrun.probes.data.loaders import Loaders
from asrun_schema.probe_evidence.base import effective
from asrun_schema.probe_evidence.data import Loader, Samples
from asrun_schema.probe_evidence.evaluation import Evaluation
from asrun_schema.probe_evidence.training import Ending

_MOST_REMEMBERED = 500_000
_MOST_EPOCHS = 200


def _kept_of(epoch: int) -> int:
    """Return how many digests an epoch keeps. Later ones keep fewer, so that the evidence is bounded."""
    return 2048 if epoch <= 3 else 64


class ExampleProbe(Probe):
    """Digests each epoch's first examples, and counts the evaluated examples that were trained on."""

    evidence = (Samples, Evaluation)

    def __init__(self, training: TrainingState) -> None:
        super().__init__(training)
        self._waiting: list[Batch] = []
        self._samples = Samples(0, [], 0)
        self._reported = 0
        self._trained_on: set[int] = set()
        self._evaluations: dict[str, tuple[Evaluation, list[int]]] = {}

    def on_batch(self, batch: Batch) -> None:
        """Keep the batch to digest. Past an epoch's first, that serves only a framework's evaluations."""
        training = self.training
        if training.wants_examples:
            self._waiting.append(batch)
            remembers = training.runs_loop and len(self._trained_on) < _MOST_REMEMBERED
            training.wants_examples = remembers or training.examples[batch.epoch] < _kept_of(batch.epoch)

    def on_epoch_forgotten(self) -> None:
        self._waiting = [batch for batch in self._waiting if batch.epoch != self.training.epoch]

    def on_read(self) -> None:
        waiting, self._waiting = self._waiting, []
        for epoch, batches in groupby(waiting, lambda batch: batch.epoch):
            self._note(epoch, digests_of(list(batches)))

    def _note(self, epoch: int, digests: list[int]) -> None:
        if epoch != self._samples.epoch:
            self._samples.whole = True
            self._report_samples()
            self._samples, self._reported = Samples(epoch, [], 0), 0
        self._samples.rows += digests[: _kept_of(epoch) - len(self._samples.rows)]
        if self.training.runs_loop and len(self._trained_on) < _MOST_REMEMBERED:
            self._trained_on.update(digests)

    def _report_samples(self) -> None:
        """Write the digests that the last report did not have."""
        samples = self._samples
        if samples.rows and samples.epoch <= _MOST_EPOCHS:
            count = self.training.examples[samples.epoch]
            emit(Samples(samples.epoch, samples.rows[self._reported :], count, samples.whole), "batches fed")
            self._reported = len(samples.rows)

    def on_evaluation(self, evaluation: EvaluationBatches) -> None:
        """Digest an evaluated set. It is reported at the end, when all the training examples are known."""
        if evaluation.shows_only_labels:
            evidence_missing([Evaluation], "the batches keep their inputs in a form that asrun cannot read")
            return
        digests = digests_of(evaluation.batches)
        if digests:
            whole = hashlib.sha256(repr(sorted(digests)).encode()).hexdigest()[:16]
            seen = Evaluation(
                evaluation.label, len(digests), whole, 0, evaluation.named_set, evaluation.named_size
            )
            if evaluation.is_partial:
                seen.skipped = f"only its first {len(digests):,} examples were compared"
            self._evaluations[evaluation.label] = seen, digests

    def on_report(self, moment: Moment) -> None:
        self._report_samples()
        for seen, digests in self._evaluations.values() if moment is Moment.LAST else ():
            seen.trained_on = sum(digest in self._trained_on for digest in digests)
            if len(self._trained_on) >= _MOST_REMEMBERED:
                seen.skipped = f"it was compared with only the first {_MOST_REMEMBERED:,} training examples"
            emit(seen, "batches evaluated")


class LoaderProbe(Probe):
    """Records how the training loader batched and ordered the examples."""

    evidence = (
        Loader,
        *effective("dataloader_persistent_workers", "dataloader_in_order"),
        *effective("train_sampling_strategy", "group_by_length", "test_batch_size"),
    )

    def on_report(self, moment: Moment) -> None:
        for size in () if self.training.runs_loop else sorted(SESSION.watcher(Loaders).evaluated_sizes):
            record_effective("test_batch_size", size, "a loader that was not trained on")
        if (loader := self.training.loader) is None:
            return
        loader.report()
        seen = Loader(
            sizes=dict(Counter(loader.sizes).most_common(8)),
            fed_sizes=dict(Counter(self.training.batch_sizes).most_common(8)),
            rows=loader.examples,
            shuffles=loader.order == "random",
            streams=loader.streams,
            workers=loader.workers,
            passes=self.training.epoch,
            alone=2 * self.training.mixed_batches < sum(self.training.batch_sizes.values()),
            once=loader.streams or loader.order not in (None, "weighted"),
            orders=loader.orders(),
        )
        emit(seen, "the data loader")

    def on_end(self, ending: Ending | None) -> None:
        training = self.training
        if ending and not training.runs_loop and training.loader and training.loader.hides_epochs():
            ending.epochs = None
