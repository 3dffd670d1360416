"""Watches `from_pretrained`: what was configured for the model and the tokenizer, and what was loaded."""

import os
import weakref
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from asrun.capture import model_calls
from asrun.capture.authors import origin_of_call, origins
from asrun.capture.requests import value_of
from asrun.frameworks.transformers.processors import Processors
from asrun.instrument.evidence import emit, guarded, log, record_effective
from asrun.instrument.patch import Watch, caller, is_inner_call, wrap
from asrun.instrument.registry import Hook
from asrun.instrument.session import SESSION, Watcher
from asrun.probes.files import saving, touched_files
from asrun.probes.tokens import saved_tokenizers
from asrun.probes.tokens.templates import TemplateRenderer
from asrun.probes.weights.revisions import loaded_revision
from asrun.recorder.setting_request import SettingRequest, request
from asrun_schema.manifest import Origin
from asrun_schema.probe_evidence.adapter import BaseRevision
from asrun_schema.probe_evidence.base import ARGUMENTS, effective
from asrun_schema.probe_evidence.tokens import SavedTokenizer
from asrun_schema.probe_evidence.weights import BaseMatch, SaveCall

if TYPE_CHECKING:
    from asrun.instrument.probe import TrainingState
    from asrun.probes.weights.base_model import ModelFingerprint

# These only say how the files are fetched, or are objects that are not single settings.
_NOT_SETTINGS = (
    "config",
    "state_dict",
    "force_download",
    "proxies",
    "weights_only",
    "use_safetensors",
    "use_fast",
    "subfolder",
)
_OF_A_TOKENIZER = ("bos_token", "eos_token", "pad_token", "add_bos_token", "add_eos_token", "chat_template")
"""These arguments are settings. `model_max_length` is not: it only warns, unless a call truncates."""


class _ModelLoad(NamedTuple):
    """Holds the arguments of a model's `from_pretrained`, and the model's state when that returned."""

    name: str
    options: dict[str, Any]
    snapshot: "ModelFingerprint"
    attention: str | None
    origins: dict[str, Origin]
    revision: BaseRevision | None


class _TokenizerLoad(NamedTuple):
    """Holds the arguments of a tokenizer's `from_pretrained`."""

    tokenizer: weakref.ref[Any]
    options: dict[str, Any]
    origins: dict[str, Origin]


class PretrainedLoads(Watcher):
    """Keeps how each model and tokenizer was loaded, until a training shows which of them it uses."""

    def __init__(self) -> None:
        self._models: weakref.WeakKeyDictionary[Any, _ModelLoad] = weakref.WeakKeyDictionary()
        self._tokenizers: list[_TokenizerLoad] = []
        self._depth = 0
        """This counts nested loads. An Auto class calls `from_pretrained` again, with other options."""

    def hooks(self) -> list[Hook]:
        return [
            Hook("transformers.modeling_utils", _install_models, [BaseMatch]),
            Hook("transformers.models.auto.auto_factory", _install_auto, [BaseMatch]),
            Hook("transformers.tokenization_utils_base", _install_tokenizers, [BaseMatch]),
        ]

    def loading_model(self, source: Any, options: dict[str, Any]) -> Watch:
        """Watch a model load from a folder or a Hub id, and take its fingerprint."""
        authors, is_outermost = origins(_settings(options)), not self._depth
        self._depth += 1
        try:
            model = yield
        finally:
            self._depth -= 1
        if is_outermost and source is not None:
            from asrun.probes.weights.base_model import ModelFingerprint

            model = model[0] if isinstance(model, tuple) else model
            name, attention = os.fspath(source), getattr(model.config, "_attn_implementation", None)
            if os.path.isdir(name):
                touched_files.note(os.path.join(name, options.get("subfolder") or "", "model.safetensors"))
            revision = None
            with guarded(BaseRevision):
                # Where the name is an adapter's, the model bears that of the base which was loaded for it.
                is_base = getattr(model.config, "name_or_path", name) == name
                revision = loaded_revision(name, options) if is_base else None
            self._models[model] = _ModelLoad(
                name,
                _settings(options),
                ModelFingerprint(model.named_parameters()),
                attention,
                authors,
                revision,
            )

    def loading_tokenizer(self, options: dict[str, Any]) -> Watch:
        settings = {name: options[name] for name in _OF_A_TOKENIZER if name in options}
        authors = origins(settings)
        tokenizer = yield
        alive = [load for load in self._tokenizers if load.tokenizer() is not None]
        latest = _TokenizerLoad(weakref.ref(tokenizer), settings, authors)
        self._tokenizers = [*alive, latest]

    def requests_of(self, training: "TrainingState", model: Any) -> list[SettingRequest]:
        """List what was configured for the model and its tokenizer, under any framework."""
        if training.tokenizer is None and (tokenizer := self._only_tokenizer()) is not None:
            training.use_tokenizer(tokenizer)
        return [*self._model_requests(training, model), *self._tokenizer_requests(training)]

    def watch_reference(self, reference: Any) -> None:
        """Record the name of a reference model, once it has scored a batch of the training."""
        modules = reference.modules() if hasattr(reference, "modules") else ()
        if (loaded := next((module for module in modules if module in self._models), None)) is None:
            return
        name = self._models[loaded].name

        def called(*_: Any) -> None:
            with guarded(*effective("ref_model")):
                if log().step:
                    handle.remove()
                    record_effective("ref_model", name, "the reference model's call")

        handle = loaded.get_input_embeddings().register_forward_pre_hook(called)

    def _only_tokenizer(self) -> Any:
        """Find the tokenizer of a loop that names none, if all that are alive agree on the ids.

        It is the one whose chat template encoded the examples, or else the one that was loaded last.
        """
        alive = [found for load in self._tokenizers if (found := load.tokenizer()) is not None]
        renderer = SESSION.watcher(TemplateRenderer)
        alive.sort(key=lambda tokenizer: renderer.was_rendered(vars(tokenizer).get("chat_template")))
        return alive[-1] if len({(t.pad_token_id, t.eos_token_id, len(t)) for t in alive}) == 1 else None

    def _tokenizer_requests(self, training: "TrainingState") -> list[SettingRequest]:
        if (tokenizer := training.tokenizer) is None:
            return []
        requests = [
            request(name, value, "the tokenizer's from_pretrained", load.origins[name])
            for load in self._tokenizers
            if load.tokenizer() is tokenizer
            for name, value in load.options.items()
        ]
        template = SESSION.watcher(Processors).template_of(training)
        for name in ("chat_template", "bos_token", "eos_token", "pad_token"):
            value = template if name == "chat_template" else getattr(tokenizer, name, None)
            if isinstance(value, str):
                requests.append(request(name, value, "the tokenizer", "default"))
        return requests

    def _model_requests(self, training: "TrainingState", model: Any) -> list[SettingRequest]:
        """List the arguments of the loaded model inside `model` that trains, if there is exactly one.

        It also compares the model's weights with the files of the base model.
        """
        from asrun.probes.weights import base_model, parameters

        if model is None:
            return []
        tracker = parameters.tracker_of(training)
        initial = tracker.initial() if tracker and not training.log.steps_done else None
        loaded = [module for module in model.modules() if module in self._models]
        loaded = [module for module in loaded if model_calls.trains(module)] or loaded
        named = value_of("base_model", [])
        if not loaded and initial and isinstance(named, str):
            with guarded(BaseMatch):
                base_model.compare(
                    named, {}, base_model.ModelFingerprint(model.named_parameters()), model, initial
                )
        if len(loaded) != 1:
            return []
        base, load = loaded[0], self._models[loaded[0]]
        requests = [
            request(name, value, "from_pretrained", load.origins[name])
            for name, value in load.options.items()
        ]
        requests.append(request("base_model", load.name, "from_pretrained", "default"))
        requests.append(request("attn_implementation", load.attention, "the model's default", "default"))
        with guarded(BaseMatch):
            _report_options(base, load)
            if not log().stamp.rank:
                base_model.report_loaded(load.name, load.options, load.snapshot)
                source = named if initial and isinstance(named, str) else load.name
                base_model.compare(source, load.options, load.snapshot, base, initial)
        return requests


def _install_models(module: ModuleType) -> None:
    """Wrap the loading, saving and checkpointing of models.

    dill pickles a class method by value, so each `from_pretrained` gets a plain function inside a `partial`.
    dill does not look into that, and so does not reach the session.
    """
    model = module.PreTrainedModel
    wrap(model, "from_pretrained", partial(_loading_model), BaseMatch)
    wrap(model, "save_pretrained", saving.save_pretrained, SaveCall)
    for name in ("gradient_checkpointing", "activation_checkpointing"):
        if f"{name}_enable" in vars(model):
            wrap(model, f"{name}_enable", _checkpointing, ARGUMENTS)


def _install_auto(module: ModuleType) -> None:
    """Wrap the Auto classes. Each copies the method when it is defined, so existing ones are wrapped too."""
    base = module._BaseAutoModelClass
    for kind in [base, *base.__subclasses__()]:
        if "from_pretrained" in vars(kind):
            wrap(kind, "from_pretrained", partial(_loading_model), BaseMatch)


def _install_tokenizers(module: ModuleType) -> None:
    wrap(module.PreTrainedTokenizerBase, "from_pretrained", partial(_loading_tokenizer), ARGUMENTS)
    wrap(module.PreTrainedTokenizerBase, "save_pretrained", saved_tokenizers.save_pretrained, SavedTokenizer)


def _settings(options: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in options.items() if k[0] != "_" and k not in _NOT_SETTINGS and v is not None}


def _loading_model(_cls: Any, pretrained_model_name_or_path: Any = None, *_: Any, **options: Any) -> Watch:
    return SESSION.watcher(PretrainedLoads).loading_model(pretrained_model_name_or_path, options)


def _loading_tokenizer(_cls: Any, *_: Any, **options: Any) -> Watch:
    return SESSION.watcher(PretrainedLoads).loading_tokenizer(options)


def _checkpointing(model: Any, *_: Any, **__: Any) -> None:
    """Note that the script itself turned gradient checkpointing on for this model."""
    if not is_inner_call(caller()):
        model_calls.add(
            model,
            request("gradient_checkpointing", True, "gradient_checkpointing_enable()", origin_of_call()),
        )


def _report_options(base: Any, load: _ModelLoad) -> None:
    where = "the loaded model"
    if load.revision:
        emit(load.revision, "the Hub's cache")
    record_effective("model_init_kwargs", load.options, "from_pretrained")
    if type(base).__module__.startswith("transformers_modules"):
        record_effective("trust_remote_code", True, where)
    heads = [module for module in base.modules() if type(module).__name__ == "Linear"]
    if heads and load.options.keys() & {"num_labels", "id2label", "label2id"}:
        record_effective("num_labels", heads[-1].out_features, where)
