"""Trainer's evaluations: which examples each named set really was, and how they were handled."""

from collections.abc import Sized
from typing import TYPE_CHECKING, Any

from asrun.instrument.evidence import effective, record_effective
from asrun.instrument.patch import Watch, watched
from asrun.probes import loaders
from asrun.recorder.stamps import opaque

if TYPE_CHECKING:
    from asrun.instrument.batches import EvaluationBatches
    from asrun.instrument.training import Training

_WHERE = "the evaluation loop"
_OF_METRICS = " ".join(effective("batch_eval_metrics", "eval_do_concat_batches", "include_for_metrics"))


class Evaluations:
    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self._open: EvaluationBatches | None = None

    def feed(self, model: Any, inputs: Any, *_: Any, **__: Any) -> Watch:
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

    def loop(self, training: "Training", label: str) -> Watch:
        trainer, measure = self.trainer, self.trainer.compute_metrics
        evaluation = self._open = training.new_evaluation(label)
        if measure is not None:
            trainer.compute_metrics = watched(measure, self._measuring, _OF_METRICS)
        try:
            yield
        finally:
            trainer.compute_metrics, self._open = measure, None
        named = trainer.eval_dataset
        named = (
            named.get(label.removeprefix("eval_"))
            if isinstance(named, dict)
            else named
            if label == "eval"
            else None
        )
        evaluation.named_size = len(named) if isinstance(named, Sized) else None
        evaluation.named_set = None if named is None else opaque(getattr(named, "_fingerprint", id(named)))
        training.evaluated(evaluation)
        if len(evaluation.batches) > 1:
            record_effective(
                "per_device_eval_batch_size", evaluation.batch_size / max(1, trainer.args.n_gpu), _WHERE
            )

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
