"""`from_pretrained`: what was configured for the model and the tokenizer, and what was loaded."""

import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from asrun.capture import model_calls
from asrun.capture.authors import origin_of_call
from asrun.capture.requests import value_of
from asrun.instrument.evidence import guarded, log, record_effective
from asrun.instrument.patch import Watch, caller, is_inner_call, wrap
from asrun.probes.files import saving, touched_files
from asrun.probes.tokens import templates
from asrun.recorder.setting_request import SettingRequest, request
from asrun_schema.manifest import Origin
from asrun_schema.probe_evidence.base import ARGUMENTS, effective
from asrun_schema.probe_evidence.weights import BaseMatch, SaveCall

if TYPE_CHECKING:
    from asrun.instrument.training import Training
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


class _Load(NamedTuple):
    name: str
    options: dict[str, Any]
    snapshot: "ModelFingerprint"
    attention: str | None
    origin: Origin


_loads: weakref.WeakKeyDictionary[Any, _Load] = weakref.WeakKeyDictionary()
_tokenizers: list[tuple[weakref.ref[Any], dict[str, Any], Origin]] = []
_depth = 0


def install_models(module: ModuleType) -> None:
    model = module.PreTrainedModel
    wrap(model, "from_pretrained", _loading_model, BaseMatch)
    wrap(model, "save_pretrained", saving.save_pretrained, SaveCall)
    for name in ("gradient_checkpointing", "activation_checkpointing"):
        if f"{name}_enable" in vars(model):
            wrap(model, f"{name}_enable", _checkpointing, ARGUMENTS)


def install_auto(module: ModuleType) -> None:
    """Auto classes copy the method when they are defined, so those that exist already need their own."""
    base = module._BaseAutoModelClass
    for kind in [base, *base.__subclasses__()]:
        if "from_pretrained" in vars(kind):
            wrap(kind, "from_pretrained", _loading_model, BaseMatch)


def install_tokenizers(module: ModuleType) -> None:
    wrap(module.PreTrainedTokenizerBase, "from_pretrained", _loading_tokenizer, ARGUMENTS)


def _settings(options: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in options.items() if k[0] != "_" and k not in _NOT_SETTINGS and v is not None}


@contextmanager
def _outermost() -> Iterator[bool]:
    """Auto classes call `from_pretrained` again, with arguments of their own."""
    global _depth
    _depth += 1
    try:
        yield _depth == 1
    finally:
        _depth -= 1


def _loading_model(_cls: Any, pretrained_model_name_or_path: Any = None, *_: Any, **options: Any) -> Watch:
    origin = origin_of_call()
    with _outermost() as outermost:
        model = yield
    if outermost and pretrained_model_name_or_path is not None:
        from asrun.probes.weights import base_model

        model = model[0] if isinstance(model, tuple) else model
        name, attention = (
            os.fspath(pretrained_model_name_or_path),
            getattr(model.config, "_attn_implementation", None),
        )
        if os.path.isdir(name):
            touched_files.note(os.path.join(name, options.get("subfolder") or "", "model.safetensors"))
        _loads[model] = _Load(name, _settings(options), base_model.ModelFingerprint(model), attention, origin)


def _loading_tokenizer(_cls: Any, *_: Any, **options: Any) -> Watch:
    origin = origin_of_call()
    tokenizer = yield
    known = (
        "bos_token",
        "eos_token",
        "pad_token",
        "add_bos_token",
        "add_eos_token",
        "chat_template",
        "model_max_length",
    )
    _tokenizers[:] = [entry for entry in _tokenizers if entry[0]() is not None][-16:]
    _tokenizers.append(
        (weakref.ref(tokenizer), {name: options[name] for name in known if name in options}, origin)
    )


def _checkpointing(model: Any, *_: Any, **__: Any) -> None:
    if not is_inner_call(caller()):
        model_calls.add(
            model,
            request("gradient_checkpointing", True, "gradient_checkpointing_enable()", origin_of_call()),
        )


def watch_reference(reference: Any) -> None:
    """A reference model counts once it has scored a batch of the training."""
    modules = reference.modules() if hasattr(reference, "modules") else ()
    if (loaded := next((module for module in modules if module in _loads), None)) is None:
        return
    name = _loads[loaded].name

    def called(*_: Any) -> None:
        with guarded(*effective("ref_model")):
            if log().step:
                handle.remove()
                record_effective("ref_model", name, "the reference model's call")

    handle = loaded.get_input_embeddings().register_forward_pre_hook(called)


def requests_of(training: "Training", model: Any) -> list[SettingRequest]:
    """What was configured for the model and its tokenizer, under any framework."""
    if training.tokenizer is None and (tokenizer := _only_tokenizer()) is not None:
        training.use_tokenizer(tokenizer)
    return [*_model_requests(training, model), *_tokenizer_requests(training.tokenizer)]


def _only_tokenizer() -> Any:
    """Find the tokenizer of a loop that names none, if all that are alive agree on the ids.

    It is the one whose chat template encoded the examples, or else the one that was loaded last.
    """
    alive = [found for reference, *_ in _tokenizers if (found := reference()) is not None]
    alive.sort(key=lambda tokenizer: templates.was_rendered(vars(tokenizer).get("chat_template")))
    return alive[-1] if len({(t.pad_token_id, t.eos_token_id, len(t)) for t in alive}) == 1 else None


def _tokenizer_requests(tokenizer: Any) -> list[SettingRequest]:
    if tokenizer is None:
        return []
    loads = [entry for entry in _tokenizers if entry[0]() is tokenizer]
    # A tokenizer's own limit only warns, unless a call tells it to truncate.
    requests = [
        request(name, value, "the tokenizer's from_pretrained", origin)
        for _, options, origin in loads
        for name, value in options.items()
        if name != "model_max_length"
    ]
    for name in ("chat_template", "bos_token", "eos_token", "pad_token"):
        if isinstance(
            value := vars(tokenizer).get(name) if name == "chat_template" else getattr(tokenizer, name, None),
            str,
        ):
            requests.append(request(name, value, "the tokenizer", "default"))
    return requests


def _model_requests(training: "Training", model: Any) -> list[SettingRequest]:
    """Of the one loaded model inside `model` that trains."""
    from asrun.probes.weights import base_model, parameters

    if model is None:
        return []
    tracker = parameters.tracker_of(training)
    initial = tracker.initial() if tracker and not training.log.steps_done else None
    loaded = [module for module in model.modules() if module in _loads]
    loaded = [module for module in loaded if model_calls.trains(module)] or loaded
    named = value_of("base_model", [])
    if not loaded and initial and isinstance(named, str):
        with guarded(BaseMatch):
            base_model.compare(named, {}, base_model.ModelFingerprint(model), initial)
    if len(loaded) != 1:
        return []
    base, load = loaded[0], _loads[loaded[0]]
    requests = [request(name, value, "from_pretrained", load.origin) for name, value in load.options.items()]
    requests.append(request("base_model", load.name, "from_pretrained", "default"))
    requests.append(request("attn_implementation", load.attention, "the model's default", "default"))
    with guarded(BaseMatch):
        _report_options(base, load)
        if not log().stamp.rank:
            base_model.report_loaded(load.name, load.snapshot)
            source = named if initial and isinstance(named, str) else load.name
            base_model.compare(source, load.options, load.snapshot, initial)
    return requests


def _report_options(base: Any, load: _Load) -> None:
    where = "the loaded model"
    record_effective("model_init_kwargs", load.options, "from_pretrained")
    if type(base).__module__.startswith("transformers_modules"):
        record_effective("trust_remote_code", True, where)
    heads = [module for module in base.modules() if type(module).__name__ == "Linear"]
    if heads and load.options.keys() & {"num_labels", "id2label", "label2id"}:
        record_effective("num_labels", heads[-1].out_features, where)
