"""Watches the calls in which Unsloth is configured, and makes fields of the user's arguments."""

import inspect
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any

from asrun.capture import authors
from asrun.frameworks.trl import SftPreparation
from asrun.frameworks.unsloth import meanings, model_parts
from asrun.instrument.evidence import record_effective
from asrun.instrument.patch import Watch, wrap
from asrun.instrument.registry import Hook
from asrun.instrument.session import SESSION, Watcher
from asrun.recorder.setting_request import Meaning, SettingRequest, request
from asrun.recorder.user_code import Owner, owner_of
from asrun_schema.probe_evidence.base import ARGUMENTS, effective
from asrun_verify.values.compare import same
from asrun_verify.values.plain_data import plain_data

if TYPE_CHECKING:
    from asrun.instrument.probe import TrainingState

_LOADERS = ("FastLanguageModel", "FastModel", "FastVisionModel", "FastTextModel", "FastSentenceTransformer")
_NOT_SETTINGS = ("model", "tokenizer", "trainer", "auto_model", "config", "num_proc", "patch_saving")
"""These arguments are the objects that are worked on, or only say how fast the work is done."""
_PASSED_ON = {
    "from_pretrained": ["model_name", "max_seq_length", "dtype", "load_in_4bit"],
    "get_peft_model": ["model", "r", "target_modules", "lora_alpha", "lora_dropout", "bias"],
    "get_chat_template": ["tokenizer", "chat_template", "mapping", "map_eos_token", "system_message"],
    "train_on_responses_only": ["trainer", "instruction_part", "response_part"],
}


@dataclass
class _Call:
    """Holds the user's arguments to one call, until a training shows whether they are its own."""

    function: str
    arguments: dict[str, Any]
    subject: weakref.ref[Any]
    """This is the model, the tokenizer or the trainer that the call returned."""
    outcome: Any = None
    """This is an adapter's seed, a template's text, or a weak reference to a trainer's model."""
    was_used: bool = False


class UnslothCalls(Watcher):
    """Keeps the user's calls of Unsloth's functions, and gives each training those that concern it."""

    def __init__(self) -> None:
        self._calls: list[_Call] = []
        self._depth = 0
        """This counts nested calls. Only the outermost has the user's arguments."""
        self._adapter_seed: int | None = None
        self._latest: list[SettingRequest] = []

    def hooks(self) -> list[Hook]:
        return [
            Hook("unsloth", _install_loaders, [ARGUMENTS]),
            Hook("unsloth.chat_templates", _install_helpers, [ARGUMENTS]),
            Hook("unsloth_zoo.dataset_utils", _install_helpers, [ARGUMENTS]),
        ]

    def calling(self, function: str, passed: dict[str, Any]) -> Watch:
        """Watch a call, and keep the arguments that are the user's once it has succeeded."""
        origins, is_outermost = authors.origins(passed), not self._depth
        users = {name: value for name, value in passed.items() if origins[name] == "captured"}
        arguments = {name: _kept(value) for name, value in users.items() if name not in _NOT_SETTINGS}
        if is_outermost:
            self._adapter_seed = None
        self._depth += 1
        try:
            result = yield
        finally:
            self._depth -= 1
        if not is_outermost or passed.get("return_function"):
            return
        if function == "from_pretrained":
            _watch_rewritten_trainer()
        subject = result[0] if isinstance(result, tuple) else result
        call = _Call(function, arguments, weakref.ref(subject), self._adapter_seed)
        if function == "get_chat_template":
            call.outcome = subject.chat_template
        elif function == "train_on_responses_only":
            call.outcome = weakref.ref(subject.model)
            call.arguments = {function: True} | arguments
        self._calls = [each for each in self._calls if each.subject() is not None or not each.was_used]
        self._calls.append(call)

    def drawing_adapter(self) -> None:
        """Note the seed that is in force as PEFT draws a new adapter's weights."""
        self._adapter_seed = sys.modules["torch"].initial_seed()

    def requests_of(self, training: "TrainingState", model: Any) -> list[SettingRequest]:
        """Put the user's arguments before the training's other settings, in place of what they became."""
        self._latest = []
        calls = self._calls_for(training.tokenizer, model) if self._calls and model is not None else {}
        if not calls:
            return []
        found: dict[str, SettingRequest] = {}
        for call in calls.values():
            call.was_used = True
            for name, value in call.arguments.items():
                # Both functions take this one, and only the loader acts on it.
                if value is not None and not (name == "max_seq_length" and name in found):
                    found[name] = request(name, value, call.function)
        arguments = {name: each.value for name, each in found.items()}
        template = calls["get_chat_template"].outcome if "get_chat_template" in calls else ""
        for name, meaning in meanings.of(arguments, model, template, training.requests).items():
            if name in found:
                found[name].mean(meaning)
        if arguments.get("map_eos_token") and str(getattr(training.tokenizer, "eos_token", None)) in template:
            record_effective("map_eos_token", True, "the training's tokenizer")
        if "full_finetuning" in arguments:
            model_parts.report_tuning(model)
        if adapted := calls.get("get_peft_model"):
            model_parts.report(model, adapted.arguments)
            if adapted.outcome is not None and "random_state" in adapted.arguments:
                record_effective(meanings.ADAPTER_SEED, adapted.outcome, "the making of the adapter")
        self._latest = list(found.values())
        training.requests[:] = meanings.merged(self._latest, training.requests, model)
        return []

    def meanings(self, configured: dict[str, Any]) -> dict[str, Meaning]:
        """Give a flag or a key the meaning of the argument that the script passed it on as."""
        return {
            name: each.meaning
            for name, value in configured.items()
            for each in self._latest
            if each.meaning != Meaning()
            and meanings.is_key_of(name, each)
            and same(plain_data(value), plain_data(each.value))
        }

    def _calls_for(self, tokenizer: Any, model: Any) -> dict[str, _Call]:
        """Pick the last call of each function that concerns this training.

        A template or a mask that no training has used yet is meant for this one, even if what the call
        returned was then thrown away.
        """
        modules = {id(module) for module in model.modules()}
        tokenizers = {id(tokenizer), id(getattr(tokenizer, "tokenizer", tokenizer))}
        found = {}
        for call in self._calls:
            subject = call.subject()
            if call.function == "get_chat_template":
                is_it = subject is not None and id(getattr(subject, "tokenizer", subject)) in tokenizers
                concerns = is_it or not call.was_used
            elif call.function == "train_on_responses_only":
                is_it = getattr(subject, "is_in_train", False)
                concerns = is_it or (not call.was_used and id(call.outcome()) in modules)
            else:
                concerns = id(subject) in modules
            if concerns:
                found[call.function] = call
        return found


def _kept(value: Any) -> Any:
    return list(value) if isinstance(value, (list, tuple)) else value


def _install_loaders(module: ModuleType) -> None:
    for loader in {vars(module)[name] for name in _LOADERS if name in vars(module)}:
        for name in ("from_pretrained", "get_peft_model"):
            if hasattr(loader, name):
                _watch(loader, name)
    _install_helpers(module)
    Hook("peft.tuners.tuners_utils", _install_tuners, effective(meanings.ADAPTER_SEED)).attach()


def _install_helpers(module: ModuleType) -> None:
    """Wrap the helpers in each module that exports them, since it may have imported them already."""
    for name in ("get_chat_template", "train_on_responses_only"):
        if vars(module).get(name):
            _watch(module, name)


def _watch_rewritten_trainer() -> None:
    """Have TRL's adapter watch the copy of `SFTTrainer` that Unsloth has put in the place of TRL's."""
    trl = sys.modules.get("trl")
    if trl and (trainer := vars(trl).get("SFTTrainer")):
        prepare = getattr(getattr(trainer, "_prepare_dataset", None), "__code__", None)
        if prepare and owner_of(prepare.co_filename) is Owner.GENERATED:
            for hook in SESSION.watcher(SftPreparation).hooks():
                if hook.module == "trl.trainer.sft_trainer":
                    hook.install(trl)


def _install_tuners(module: ModuleType) -> None:
    wrap(module.BaseTuner, "inject_adapter", partial(_drawing_adapter), *effective(meanings.ADAPTER_SEED))


def _watch(owner: Any, name: str) -> None:
    """Wrap a function. The probe lies inside a `partial`, so that dill does not reach the session."""
    wrap(owner, name, partial(_calling, name, _positional_names(getattr(owner, name), name)), ARGUMENTS)


def _positional_names(function: Callable[..., Any], name: str) -> list[str]:
    """Name a function's positional parameters. Some only take `*args`, and pass them on."""
    parameters = inspect.signature(function).parameters.values()
    names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    return names if len(names) > 1 else _PASSED_ON[name]


def _calling(function: str, names: list[str], /, *args: Any, **options: Any) -> Watch:
    return SESSION.watcher(UnslothCalls).calling(function, dict(zip(names, args, strict=False)) | options)


def _drawing_adapter(*_: Any, **__: Any) -> None:
    SESSION.watcher(UnslothCalls).drawing_adapter()
