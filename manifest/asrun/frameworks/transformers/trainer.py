"""transformers' Trainer, and whatever builds on it.

It adds no callback, which would show in the saved state. It watches the handler that calls them.
"""

import math
import re
import sys
import weakref
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from asrun.capture import config_objects
from asrun.capture.authors import origin_of_call
from asrun.frameworks import trl
from asrun.frameworks.plain import steps
from asrun.frameworks.transformers import pretrained
from asrun.frameworks.transformers.evaluation import Evaluations
from asrun.frameworks.transformers.events import EventSteps
from asrun.frameworks.transformers.methods import MethodProbe, watching
from asrun.instrument.evidence import guarded, log, record_effective
from asrun.instrument.patch import Watch, wrap
from asrun.instrument.session import SESSION
from asrun.probes.data import data_sources, loaders
from asrun.probes.files.output_directory import learn_directory
from asrun.probes.optimizer.schedulers import unwrapped
from asrun.probes.tokens import templates
from asrun.recorder.setting_request import SettingRequest, request
from asrun_schema.probe_evidence.base import STEPS, effective
from asrun_schema.probe_evidence.compute import Advantages, Rewards
from asrun_schema.probe_evidence.data import Samples
from asrun_schema.probe_evidence.evaluation import Evaluation, Events
from asrun_schema.probe_evidence.sources import SetSizes
from asrun_schema.probe_evidence.tokens import Tokens
from asrun_schema.probe_evidence.training import Ending, Plan

_OF_THE_OPTIMIZER = ("learning_rate", "optim", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon")
_OF_THE_SCHEDULER = ("lr_scheduler_type", "warmup_steps", "warmup_ratio", "lr_scheduler_kwargs")
_OF_THE_LOADERS = (
    "split_batches",
    "dispatch_batches",
    "even_batches",
    "use_seedable_sampler",
    "non_blocking",
)
_followed: weakref.WeakKeyDictionary[Any, "_Follower"] = weakref.WeakKeyDictionary()
_trained: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
"""A weak reference to each Trainer's last training."""
_built: weakref.WeakSet[Any] = weakref.WeakSet()
"""Optimizers and schedulers that Trainer made from its arguments."""


def install(module: ModuleType) -> None:
    trainer = module.Trainer
    wrap(trainer, "train", _training, STEPS)
    wrap(trainer, "create_optimizer", _creating_optimizer, Plan)
    wrap(trainer, "create_scheduler", _creating_scheduler, Plan)
    wrap(trainer, "evaluation_loop", _evaluation_loop, Evaluation)
    handler = module.CallbackHandler
    wrap(handler, "call_event", _event, STEPS)
    handler.on_step_begin = _stoppable(handler.on_step_begin)
    wrap(
        sys.modules["transformers.trainer_pt_utils"].LabelSmoother,
        "__call__",
        _smoothing,
        *effective("label_smoothing_factor"),
    )


def _stoppable(on_step_begin: Any) -> Any:
    def begin(*args: Any, **kwargs: Any) -> Any:
        if (current := SESSION.active()) and current.steps:
            current.between_steps()
        return on_step_begin(*args, **kwargs)

    return begin


def _creating_optimizer(trainer: Any, *_: Any, **__: Any) -> Watch:
    if trainer.optimizer is None and getattr(trainer, "optimizer_cls_and_kwargs", None) is None:
        yield
        _built.add(unwrapped(trainer.optimizer))


def _creating_scheduler(trainer: Any, *_: Any, **__: Any) -> Watch:
    if trainer.lr_scheduler is None:
        yield
        _built.add(trainer.lr_scheduler)


def _smoothing(smoother: Any, *_: Any, **__: Any) -> None:
    if (current := SESSION.active()) and log().step:
        current.smooths_labels = True
        record_effective("label_smoothing_factor", smoother.epsilon, "the label smoother")


def _training(trainer: Any, resume_from_checkpoint: Any = None, *_: Any, **__: Any) -> Watch:
    steps.hook()
    follower = _followed[trainer.callback_handler] = _Follower(trainer, resume_from_checkpoint)
    probes: dict[str, MethodProbe] = {
        "training_step": (follower.feed, [Tokens, Samples]),
        "prediction_step": (follower.evaluations.feed, [Evaluation]),
        "evaluate": (follower.evaluating, [Events]),
    }
    if hasattr(trainer, "num_generations"):
        probes["_prepare_inputs"] = follower.generating, trl.GENERATION_EVIDENCE
    if hasattr(trainer, "_calculate_rewards"):
        with guarded(Rewards):
            follower.rewards = trl.RewardSpread(trainer)
            probes["_calculate_rewards"] = follower.rewards.feed, [Rewards]
            if hasattr(trainer, "_generate_and_score_completions"):
                probes["_generate_and_score_completions"] = follower.rewards.weigh, [Advantages]
    try:
        with watching(trainer, probes):
            yield
    finally:
        del _followed[trainer.callback_handler]
        if follower.training:
            follower.training.end(None)
            _trained[trainer] = weakref.ref(follower.training)


def _event(handler: Any, event: str, _args: Any, state: Any, control: Any, **details: Any) -> None:
    if (follower := _followed.get(handler)) and (react := getattr(follower, event, None)):
        react(state, control, **{key: details[key] for key in ("logs", "metrics") if key in details})


def _evaluation_loop(trainer: Any, dataloader: Any, *args: Any, **options: Any) -> Watch:
    label, follower = options.get("metric_key_prefix", "eval"), _followed.get(trainer.callback_handler)
    latest, paused = SESSION.latest, templates.set_paused(True)
    try:
        if follower and follower.training:
            yield from follower.evaluations.loop(follower.training, label)
        elif latest:
            record_effective("evaluated_afterwards", label, "Trainer.evaluation_loop")
            if trainer in _trained and _trained[trainer]() is latest and latest.log is log():
                yield from Evaluations(trainer).afterwards(latest, label, dataloader)
    finally:
        templates.set_paused(paused)


class _Follower:
    """Follows one call of `train`. Its `on_` methods are the callback events."""

    def __init__(self, trainer: Any, resumes: Any) -> None:
        self.trainer, self.resumes = trainer, resumes
        self.training: Any = None
        self.events = EventSteps()
        self.evaluations = Evaluations(trainer)
        self.rewards: trl.RewardSpread | None = None
        self._generations: trl.Generations | None = None
        self._new_epoch = True
        self._logged_not_finite = False
        self._origin = origin_of_call()

    def on_train_begin(self, state: Any, _control: Any) -> None:
        from asrun.probes.compute.model_state import report_wrapper

        trainer, args = self.trainer, self.trainer.args
        current = self.training = SESSION.begin("transformers")
        learn_directory(Path(args.output_dir))
        if state.global_step:
            current.log.resume(state.global_step)
        plan = current.plan
        plan.total_steps = state.max_steps
        plan.own_optimizer = trainer.optimizer is not None and unwrapped(trainer.optimizer) not in _built
        plan.own_scheduler = trainer.lr_scheduler not in _built
        plan.batch_scale = max(1, args.n_gpu) / (args.world_size if trainer.accelerator.split_batches else 1)
        current.use_tokenizer(
            getattr(trainer, "processing_class", None) or getattr(trainer.data_collator, "tokenizer", None)
        )
        with suppress(TypeError):  # A list has no weak reference.
            current.dataset = weakref.ref(trainer.train_dataset)
        with guarded(SetSizes):
            data_sources.report_sets(trainer.train_dataset, trainer.eval_dataset)
        with guarded(*effective("ref_model")):
            pretrained.watch_reference(getattr(trainer, "ref_model", None))
        current.requests = self._requests()
        current.start(trainer.model)
        report_wrapper(trainer.model_wrapped)
        options = {name: getattr(trainer.accelerator, name, None) for name in _OF_THE_LOADERS}
        record_effective("accelerator_config", options, "the trainer's accelerator")

    def _requests(self) -> list[SettingRequest]:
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
        if self._new_epoch:
            self._new_epoch = False
            self.training.begin_epoch(loaders.latest())
            if self.training.epoch == 1:
                self._report_columns(inputs)
        self.training.feed(inputs)

    def _report_columns(self, inputs: Any) -> None:
        with guarded(*effective("label_names")):
            trainer, source = self.trainer, self.training.loader
            if isinstance(inputs, dict) or hasattr(inputs, "keys"):
                record_effective(
                    "label_names", [name for name in trainer.label_names if name in inputs], "batches fed"
                )
                if hasattr(trainer.args, "precompute_ref_log_probs"):
                    held = any(re.fullmatch(r"ref(erence)?_\w*logps", name) for name in inputs)
                    record_effective("precompute_ref_log_probs", held, "batches fed")
            given, wanted = (
                getattr(trainer.train_dataset, "column_names", None),
                getattr(trainer, "_signature_columns", None),
            )
            if (
                source
                and source.columns
                and given
                and set(given) - set(wanted or ["input_ids", "labels", "attention_mask"])
            ):
                record_effective(
                    "remove_unused_columns", set(source.columns) != set(given), "the training loader"
                )
            if (
                source
                and source.order == "group_by_length"
                and trainer.args.length_column_name in (source.columns or ())
            ):
                record_effective(
                    "length_column_name", trainer.args.length_column_name, "the training sampler"
                )

    def generating(self, prompts: Any, *_: Any, **__: Any) -> Watch:
        self._generations = self._generations or trl.Generations(self.trainer)
        return self._generations.feed(prompts)

    def on_step_end(self, _state: Any, _control: Any) -> None:
        self.training.end_step()

    def on_log(self, state: Any, _control: Any, logs: Any = None) -> None:
        if "loss" in (logs or {}):
            self.events.add("log", state.global_step)
            self._logged_not_finite |= not math.isfinite(logs["loss"])

    def evaluating(self, *_: Any, **__: Any) -> None:
        """A subclass's own `evaluate` need not tell the callbacks."""
        self.events.add("eval", self.trainer.state.global_step)

    def on_evaluate(self, state: Any, _control: Any, metrics: Any = None) -> None:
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
