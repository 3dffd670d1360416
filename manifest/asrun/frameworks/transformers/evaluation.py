"""Watches Trainer's evaluations: which examples each named set really held, and how they were handled."""

from collections.abc import Sized
from typing import TYPE_CHECKING, Any

from asrun.frameworks.transformers.methods import MethodProbe, watching
from asrun.instrument.evidence import record_effective
from asrun.instrument.patch import Watch, watched
from asrun.probes.data import loaders
from asrun.recorder.stamps import opaque
from asrun_schema.probe_evidence.base import effective
from asrun_schema.probe_evidence.evaluation import Evaluation

if TYPE_CHECKING:
    from asrun.instrument.batches import EvaluationBatches
    from asrun.instrument.training import Training

_WHERE = "the evaluation loop"
_ROWS_COMPARED = 8
_OF_METRICS = effective("batch_eval_metrics", "eval_do_concat_batches", "include_for_metrics")


def _is_from(fed: Any, named: Any) -> bool:
    """Tell whether the dataset that was fed is the named one.

    Trainer feeds a copy of a `datasets` table, without the columns that the model does not take.
    """
    if fed is named or not all(
        hasattr(each, "_fingerprint") and isinstance(each, Sized) for each in (fed, named)
    ):
        return fed is named
    heads = [each.with_format(None)[:_ROWS_COMPARED] for each in (fed, named)]
    return len(fed) == len(named) and all(heads[1].get(name) == values for name, values in heads[0].items())


class Evaluations:
    """Collects the batches of one Trainer's evaluations, and hands each evaluation to the training."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self._open: EvaluationBatches | None = None

    def feed(self, model: Any, inputs: Any, *_: Any, **__: Any) -> Watch:
        """Add the batch of a prediction step to the evaluation under way."""
        if self._open is not None:
            first = not self._open.examples
            self._open.add(inputs, loaders.drawn_sizes())
            _, logits, _labels = yield
            if first:
                record_effective("prediction_loss_only", logits is None, _WHERE)
                generated = hasattr(logits, "is_floating_point") and not logits.is_floating_point()
                record_effective("predict_with_generate", generated, _WHERE)
                dtype = str(next(model.parameters()).dtype)
                record_effective("bf16_full_eval", dtype == "torch.bfloat16", _WHERE)
                record_effective("fp16_full_eval", dtype == "torch.float16", _WHERE)

    def afterwards(self, training: "Training", label: str, loader: Any) -> Watch:
        """Watch an evaluation that runs after `train()`.

        It counts only if it is of the trainer's evaluation set, since a script may score any examples, its
        training set too, under any label.
        """
        from asrun.instrument.probe import Moment

        named = self._named(label)
        held_out = named is not None and _is_from(getattr(loader, "dataset", None), named)
        with watching(self.trainer, {"prediction_step": MethodProbe(self.feed, [Evaluation])}):
            yield from self.loop(training, label, held_out)
        if held_out:
            training.report(Moment.LAST)

    def _named(self, label: str) -> Any:
        """Return the trainer's evaluation set that has this label, if any."""
        named = self.trainer.eval_dataset
        if isinstance(named, dict):
            return named.get(label.removeprefix("eval_"))
        return named if label == "eval" else None

    def loop(self, training: "Training", label: str, held_out: bool = True) -> Watch:
        """Watch one evaluation loop. The training is told of it only if its examples are `held_out`."""
        trainer, measure = self.trainer, self.trainer.compute_metrics
        evaluation = self._open = training.new_evaluation(label)
        if measure is not None:
            trainer.compute_metrics = watched(measure, self._measuring, *_OF_METRICS)
        try:
            yield
        finally:
            trainer.compute_metrics, self._open = measure, None
        named = self._named(label)
        evaluation.named_size = len(named) if isinstance(named, Sized) else None
        evaluation.named_set = None if named is None else opaque(getattr(named, "_fingerprint", id(named)))
        if held_out:
            training.evaluated(evaluation)
        if len(evaluation.batches) > 1:
            for setting in ("per_device_eval_batch_size", "test_batch_size"):
                record_effective(setting, evaluation.batch_size / max(1, trainer.args.n_gpu), _WHERE)

    def _measuring(self, prediction: Any, *_: Any, **options: Any) -> None:
        record_effective("batch_eval_metrics", "compute_result" in options, "compute_metrics")
        record_effective(
            "eval_do_concat_batches", not isinstance(prediction.predictions, list), "compute_metrics"
        )
        given = [
            name
            for name, key in (("inputs", "inputs"), ("loss", "losses"))
            if getattr(prediction, key, None) is not None
        ]
        record_effective("include_for_metrics", given, "compute_metrics")
