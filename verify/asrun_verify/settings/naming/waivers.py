"""The built-in waivers, for keys that can change neither the weights nor a reported number.

A name only suggests a waiver. The value must also be of the kind that the reason speaks of, such as a text
for a place. A name with other common meanings must moreover lie outside the sections that describe the model
and the data, where `output` is a layer's width and `tags` are classes.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from asrun_schema.values import Content
from asrun_verify.settings.comparisons import canonical, never
from asrun_verify.settings.naming.paths import looks_like_a_path
from asrun_verify.values.numbers import count, number
from asrun_verify.values.patterns import Pattern
from asrun_verify.values.plain_data import plain_data

Kind = Callable[[Any], bool]
"""A test of whether a value is of the kind that a waiver's reason speaks of."""

_RUN_SECTION = Pattern(
    r"(train(ing|er)?|sft|dpo|fit|finetune|run(time|ner)?|job|exp(eriment)?|project|meta(data)?|log(s|ging|ger)?"
    r"|track(ing|er)|monitor(ing)?|report(ing)?|paths?|dirs?|io|outputs?|sav(e|ing)|(model_)?checkpoint(s|ing)?"
    r"|ckpt|callbacks|hub|hf|huggingface|dist(ributed)?|ddp|env|system|setup|general|common|misc|base|defaults?"
    r"|config|cfg|args|h?params|hyper_?param(eter)?s|lightning)(_?(args|arguments|config|params|kwargs))?"
)
_PART_SECTION = Pattern(r"(\w+_)?(model|net(work)?|data(set|module)?|tokenizer|head|loss|teacher)")


def _text(value: Any) -> bool:
    return isinstance(value, (str, Content))


def _texts(value: Any) -> bool:
    return _text(value) or (isinstance(value, list) and all(map(_text, value)))


def _whole_number(value: Any) -> bool:
    return count(value) is not None or number(value) == -1


def _amount(value: Any) -> bool:
    return number(value) is not None


def _switch(value: Any) -> bool:
    return canonical(value) in (True, False, None)


def _off(value: Any) -> bool:
    return not canonical(value)


def _collection(value: Any) -> bool:
    return isinstance(value, (list, dict))


def _any_of(*kinds: Kind) -> Kind:
    return lambda value: any(kind(value) for kind in kinds)


def _spelt(pattern: str) -> Kind:
    """Accept a text that matches the pattern, or a list of such texts."""
    return lambda value: all(
        isinstance(each, str) and re.fullmatch(pattern, each, re.IGNORECASE)
        for each in (value if isinstance(value, list) else [value])
    )


def _configs(value: Any) -> bool:
    """Accept Hydra's defaults list, whose items are names or choices of a group."""
    return isinstance(value, list) and all(_text(each) or isinstance(each, dict) for each in value)


_identifier = _any_of(_text, _whole_number)
_option = _any_of(_text, _switch, _whole_number, _collection)
_level = _any_of(_switch, _whole_number, _spelt("passive|detail|debug|info|warn(ing)?|error|critical|notset"))
_credential = _any_of(lambda value: isinstance(value, bool), _spelt(r"\S{16,}|\$.*|<\w*token>|"))
_interval = _any_of(_amount, _off, _spelt("steps?|epochs?|best"))


class Hint(NamedTuple):
    """Names that suggest a waiver, and what must bear them out."""

    names: str
    """A regular expression for the end of a key, from the start of one of its dotted parts."""
    kind: Kind
    is_ambiguous: bool = False
    """Whether the names mean something else in a section about the model or the data."""
    library_defines: bool = False
    """Whether a library has an argument of that name and meaning, so that its own needs no other proof."""


_TRACKER = r"(wandb|trackio|mlflow|swanlab|tensorboard|neptune)"
_HINTS = {
    "a label or a destination of logs; the training never reads it": [
        Hint(r"run_name|(tracker_)?project_name|exp(eriment)?_name|expname", _identifier),
        Hint(r"_?notes|_comments?|description", _texts),
        Hint(r"logging_dir|log_?(dir|file)", _text),
        Hint(r"project", _text, is_ambiguous=True),
        # Outside a section about logging, these may just as well choose the examples.
        Hint(
            r"(log(s|ging|ger)?|track(ing|er)|meta(data)?|hub)\.(tags|experiment)", _texts, is_ambiguous=True
        ),
        # Hydra's templates name the phase so. In GLUE's scripts and their kin, it picks the data.
        Hint(r"task_name", _spelt("train|eval|debug|default"), is_ambiguous=True),
        Hint(r"report_to", _any_of(_texts, _off)),
        Hint(r"use_wandb|log_wandb|plot_loss", _switch),
        Hint(r"track", _switch, is_ambiguous=True),
        Hint(rf"{_TRACKER}([_.](?!config\.|parameters\.|sweep\.).*)?|logger\..*", _option),
        # COMET is also a metric of translations, with a model and a weight.
        Hint(
            r"comet([_.](project|workspace|experiment|api_key|mode\b|online|offline|tags|name).*)?", _option
        ),
        Hint(r"peft_version|transformers_version", _spelt(r"\d+\.\d+.*|unknown")),
        Hint(r"lora\.peft_type", _spelt("lora")),
        Hint(r"peft_type|auto_mapping(\..*)?", never, library_defines=True),
    ],
    "changes only what is printed": [
        # A script's own debug mode often trains on less data. These are Trainer's options.
        Hint(r"debug", _spelt("((underflow_overflow|tpu_metrics_debug) ?)*")),
        Hint(r"disable_tqdm|log_on_each_node|skip_memory_metrics|quiet", _switch),
        Hint(r"enable_progress_bar|enable_model_summary|print_config", _switch),
        Hint(r"log_level(_replica)?|verbose", _level),
        Hint(r"log_interval|print_(freq|every)", _interval),
        Hint(r"logger", _any_of(_text, _switch, _collection)),
        Hint(r"callbacks\.\w*(progress_bar|model_summary)\..*", _option),
    ],
    "this value turns nothing on, so there is nothing to check": [Hint(r"debug", _off)],
    "says where the files go, not what is in them": [
        Hint(r"output_dir|out_?dir|outf|save_dir|default_root_dir|cache_dir|work_dir", _text),
        # In a section about the model or the data, such a folder is an input.
        Hint(r"(checkpoint|ckpt|results?)_dir|dirpath", _text, is_ambiguous=True),
        Hint(r"((model_)?checkpoint|ckpt)\.filename", _text, is_ambiguous=True),
        Hint(r"output", looks_like_a_path, is_ambiguous=True),
        Hint(r"overwrite_output_dir|save_on_each_node|save_safetensors|local_files_only", _switch),
        Hint(r"push_to_hub|hub_(private(_repo)?|always_push)", _switch),
        Hint(r"push_to_hub_\w+", _any_of(_text, _switch)),
        Hint(r"hub_(token|strategy)", _text),
        Hint(
            r"hub_(model_id|revision|repo(_id|_name)?|org(anization)?|user(name)?)", _text, is_ambiguous=True
        ),
    ],
    "a credential; it grants access, and is not recorded": [
        Hint(r"(use_auth|hf)_token", _any_of(_text, _switch)),
        Hint(r"token", _credential, is_ambiguous=True, library_defines=True),
    ],
    "says which checkpoints are kept; the saved model is checked separately": [
        Hint(r"save_strategy|save_steps|checkpointing_steps", _interval),
        Hint(r"save_total_limit|saves_per_epoch|checkpoint_hist|checkpoints_total_limit", _whole_number),
        Hint(r"save_top_k", _whole_number),
        Hint(r"save_only_model|enable_jit_checkpoint|always_save_checkpoint", _switch),
        Hint(r"save_last", _any_of(_switch, _spelt("link"))),
        # In a section about the model, it is gradient checkpointing.
        Hint(r"enable_checkpointing", _switch, is_ambiguous=True),
    ],
    "changes speed or memory, and no value that is computed": [
        Hint(r"(dataloader_)?pin_mem(ory)?|low_cpu_mem_usage|use_cache", _switch),
        Hint(r"(dataloader_)?prefetch_factor|torch_empty_cache_steps|eval_accumulation_steps", _whole_number),
        Hint(r"ddp_(timeout|bucket_cap_mb)", _amount),
        Hint(r"(dataloader_)?multiprocessing_context", _spelt("fork|spawn|forkserver|<.*context>")),
        Hint(r"activation_offloading", _any_of(_switch, _spelt("legacy|disk|hidden_states"))),
        Hint(r"runtime_config", never, library_defines=True),
    ],
    "a trial of the validation loop before the training, whose results are dropped": [
        Hint(r"num_sanity_val_steps", _whole_number)
    ],
    "tells Hydra how to run the job or to build an object": [
        Hint(
            r"hydra[./](run|sweep(er)?|launcher|job|(job|hydra)_logging|(hydra_)?help|output(_subdir)?|verbose"
            r"|searchpath|mode|callbacks|env|overrides|runtime)([./].*)?",
            _option,
        ),
        Hint(r"_(partial|recursive)_", _switch),
        Hint(r"_convert_", _spelt("none|partial|object|all")),
    ],
    "it names another config, whose keys are fields": [
        Hint(r"_base_|_BASE_", _texts),
        Hint(r"defaults", _configs, is_ambiguous=True),
    ],
    "set by the launcher, to tell a process which one it is": [
        Hint(r"local_rank", _whole_number, is_ambiguous=True)
    ],
}
_PATTERNS = [
    (Pattern(rf"(?:.*\.)?(?:{hint.names})"), hint, reason)
    for reason, hints in _HINTS.items()
    for hint in hints
]


def suggested_reason(name: str) -> str | None:
    """Give the reason for which a key of this name is waived, when its value bears the name out."""
    return next((reason for pattern, _, reason in _PATTERNS if pattern.fullmatch(name)), None)


def waiver_of(name: str, value: Any, is_library_argument: bool = False) -> str | None:
    """Give the reason why a key needs no check, if its name suggests one and something else bears it out.

    `is_library_argument` says that the value was seen as an argument of a library that is running the job.
    A null configures nothing, so it fits any reason.
    """
    for pattern, hint, reason in _PATTERNS:
        if not pattern.fullmatch(name):
            continue
        if value is None or (hint.library_defines and is_library_argument):
            return reason
        # The record hides some values by their name alone, so a text or a number is judged as it was given.
        given = value if type(value) in (str, int) else plain_data(value, name)
        if hint.kind(given) and (not hint.is_ambiguous or _is_about_the_run(name)):
            return reason
    return None


def _is_about_the_run(name: str) -> bool:
    """Tell whether a key lies at the top of its config, or in a section about running and saving the job."""
    sections = name.lower().split(".")[:-1]
    if any(map(_PART_SECTION.fullmatch, sections)):
        return False
    return not sections or bool(_RUN_SECTION.fullmatch(sections[0]))
