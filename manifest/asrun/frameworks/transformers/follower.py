"""Follows one call of `Trainer.train`, and tells the training where its epochs, batches and steps are."""

import math
import re
import weakref
from collections.abc import Container
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from asrun.capture import config_objects
from asrun.capture.authors import origin_of_call
from asrun.frameworks.transformers import online
from asrun.frameworks.transformers.evaluation import Evaluations
from asrun.frameworks.transformers.events import EventSteps
from asrun.frameworks.transformers.methods import MethodProbe
from asrun.frameworks.transformers.pretrained import PretrainedLoads
from asrun.instrument.evidence import guarded, record_effective
from asrun.instrument.patch import Watch
from asrun.instrument.session import SESSION
from asrun.probes.data import loaders
from asrun.probes.data.data_sources import DatasetLoads
from asrun.probes.files.output_directory import learn_directory
from asrun.probes.optimizer.schedulers import unwrapped
from asrun.recorder.setting_request import SettingRequest, request
from asrun_schema.probe_evidence.base import effective
from asrun_schema.probe_evidence.compute import Advantages, Rewards
from asrun_schema.probe_evidence.data import Samples
from asrun_schema.probe_evidence.evaluation import Evaluation, Events
from asrun_schema.probe_evidence.sources import SetSizes
from asrun_schema.probe_evidence.tokens import Tokens
from asrun_schema.probe_evidence.training import Ending

if TYPE_CHECKING:
    from asrun.instrument.training import Training

_OF_THE_OPTIMIZER = ("learning_rate", "optim", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon")
_OF_THE_SCHEDULER = ("lr_scheduler_type", "warmup_steps", "warmup_ratio", "lr_scheduler_kwargs")
_OF_THE_LOADERS = (
    "split_batches",
    "dispatch_batches",
    "even_batches",
    "use_seedable_sampler",
    "non_blocking",
)


class TrainerFollower:
    """Follows one call of `train`. Its `on_` methods are the callback events."""

    training: "Training"
    """This is there once `has_begun` is true."""

    def __init__(self, trainer: Any, resumes: Any, built_by_trainer: Container[Any]) -> None:
        self.trainer, self.resumes, self._built = trainer, resumes, built_by_trainer
        self.has_begun = False
        self.events = EventSteps()
        self.evaluations = Evaluations(trainer)
        self.rewards: online.RewardSpread | None = None
        self._generations: online.Generations | None = None
        self._new_epoch = True
        self._logged_not_finite = False
        self._origin = origin_of_call()

    def method_probes(self) -> dict[str, MethodProbe]:
        """Name the trainer's methods to watch. An online trainer has some for generating and for rewards."""
        trainer = self.trainer
        probes = {
            "training_step": MethodProbe(self.feed, [Tokens, Samples]),
            "prediction_step": MethodProbe(self.evaluations.feed, [Evaluation]),
            "evaluate": MethodProbe(self.evaluating, [Events]),
        }
        if hasattr(trainer, "num_generations"):
            probes["_prepare_inputs"] = MethodProbe(self.generating, online.GENERATION_EVIDENCE)
            probes |= online.template_probes(trainer)
        if hasattr(trainer, "_calculate_rewards"):
            with guarded(Rewards):
                self.rewards = online.RewardSpread(trainer)
                probes["_calculate_rewards"] = MethodProbe(self.rewards.feed, [Rewards])
                if hasattr(trainer, "_generate_and_score_completions"):
                    probes["_generate_and_score_completions"] = MethodProbe(self.rewards.weigh, [Advantages])
        return probes

    def on_train_begin(self, state: Any, _control: Any) -> None:
        from asrun.probes.compute.model_state import report_wrapper

        trainer, args = self.trainer, self.trainer.args
        current = self.training = SESSION.begin("transformers")
        self.has_begun = True
        current.judged_early = not state.is_hyper_param_search
        learn_directory(Path(args.output_dir))
        if state.global_step:
            current.log.resume(state.global_step)
        plan = current.plan
        plan.total_steps = state.max_steps
        plan.own_optimizer = trainer.optimizer is not None and unwrapped(trainer.optimizer) not in self._built
        plan.own_scheduler = trainer.lr_scheduler not in self._built
        plan.batch_scale = max(1, args.n_gpu) / (args.world_size if trainer.accelerator.split_batches else 1)
        current.use_tokenizer(
            getattr(trainer, "processing_class", None) or getattr(trainer.data_collator, "tokenizer", None)
        )
        with suppress(TypeError):  # A list has no weak reference.
            current.dataset = weakref.ref(trainer.train_dataset)
        with guarded(SetSizes):
            SESSION.watcher(DatasetLoads).report_sets(trainer.train_dataset, trainer.eval_dataset)
        with guarded(*effective("ref_model")):
            SESSION.watcher(PretrainedLoads).watch_reference(reference := getattr(trainer, "ref_model", None))
            if reference is not None:
                current.reference = weakref.ref(reference)
        current.requests = self._requests()
        current.start(trainer.model)
        report_wrapper(trainer.model_wrapped)
        options = {name: getattr(trainer.accelerator, name, None) for name in _OF_THE_LOADERS}
        record_effective("accelerator_config", options, "the trainer's accelerator")

    def _requests(self) -> list[SettingRequest]:
        """List what was configured through the Trainer: its arguments, its rewards and its checkpoint."""
        plan, requests = self.training.plan, config_objects.requests_of(self.trainer.args)
        replaced = {
            *(_OF_THE_OPTIMIZER if plan.own_optimizer else ()),
            *(_OF_THE_SCHEDULER if plan.own_scheduler else ()),
        }
        for each in requests:
            if each.origin == "default" and each.setting in replaced:
                each.value = None  # The script put its own in the place of this default.
        if self.rewards:
            names = self.trainer.reward_func_names
            requests.append(request("reward_funcs", names, type(self.trainer).__name__, self._origin))
        if self.resumes:
            requests.insert(0, request("resume_from_checkpoint", self.resumes, "train()"))
        return requests

    def on_epoch_begin(self, _state: Any, _control: Any) -> None:
        self._new_epoch = True

    def on_step_begin(self, state: Any, _control: Any) -> None:
        self.training.begin_step(state.global_step + 1)

    def feed(self, _model: Any, inputs: Any, *_: Any, **__: Any) -> None:
        """Give the training the batch of a call of `training_step`."""
        if self._new_epoch:
            self._new_epoch = False
            self.training.begin_epoch(loaders.latest())
            if self.training.epoch == 1:
                self._report_columns(inputs)
        self.training.feed(inputs)

    def _report_columns(self, inputs: Any) -> None:
        """Record which of the dataset's columns reached the first batch, the loader and the sampler."""
        with guarded(*effective("label_names")):
            trainer, loader = self.trainer, self.training.loader
            if isinstance(inputs, dict) or hasattr(inputs, "keys"):
                labels = [name for name in trainer.label_names if name in inputs]
                record_effective("label_names", labels, "batches fed")
                if hasattr(trainer.args, "precompute_ref_log_probs"):
                    held = any(re.fullmatch(r"ref(erence)?_\w*logps", name) for name in inputs)
                    record_effective("precompute_ref_log_probs", held, "batches fed")
            given = getattr(trainer.train_dataset, "column_names", None)
            wanted = getattr(trainer, "_signature_columns", None) or ["input_ids", "labels", "attention_mask"]
            if not loader or not loader.columns:
                return
            if given and set(given) - set(wanted):
                removed = set(loader.columns) != set(given)
                record_effective("remove_unused_columns", removed, "the training loader")
            if (
                loader.order == "group_by_length"
                and (name := trainer.args.length_column_name) in loader.columns
            ):
                record_effective("length_column_name", name, "the training sampler")

    def generating(self, prompts: Any, *_: Any, **__: Any) -> Watch:
        self._generations = self._generations or online.Generations(self.trainer)
        return self._generations.feed(prompts)

    def on_step_end(self, _state: Any, _control: Any) -> None:
        self.training.end_step()

    def on_log(self, state: Any, _control: Any, logs: dict[str, Any] | None = None) -> None:
        if logs and "loss" in logs:
            self.events.add("log", state.global_step)
            self._logged_not_finite |= not math.isfinite(logs["loss"])

    def evaluating(self, *_: Any, **__: Any) -> None:
        """Note a call of `evaluate`, since a subclass's own need not tell the callbacks."""
        self.events.add("eval", self.trainer.state.global_step)

    def on_evaluate(self, state: Any, _control: Any, metrics: dict[str, Any] | None = None) -> None:
        self.events.add("eval", state.global_step)
        if self.trainer.args.load_best_model_at_end:
            values = {
                k: v
                for k, v in (metrics or {}).items()
                if isinstance(v, (int, float)) and "_per_second" not in k
            }
            self.training.measured(state.global_step, values)

    def on_save(self, state: Any, _control: Any) -> None:
        self.events.add("save", state.global_step)
        self.training.checkpoint()

    def on_train_end(self, state: Any, _control: Any) -> None:
        self.events.report()
        if self.rewards:
            self.rewards.report()
        if self._generations:
            self._generations.report()
        record_effective("num_input_tokens_seen", state.num_input_tokens_seen, "the trainer's state")
        early = state.global_step < state.max_steps and self.trainer.control.should_training_stop
        self.training.end(Ending(stopped_early=bool(early), epochs=state.epoch))
        if self.training.had_non_finite_loss and self.events.runs.get("log"):
            record_effective(
                "logging_nan_inf_filter", not self._logged_not_finite, "the log, compared with the losses"
            )
