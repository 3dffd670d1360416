"""Keys that say what is tuned, known by their form: LoRA's options, what to freeze, and how to start."""

import re
from typing import Any

from asrun_verify.artifacts.lora import names_of
from asrun_verify.settings.comparisons import canonical
from asrun_verify.settings.row import CheckUse, use
from asrun_verify.values.patterns import Pattern

_LORA = r"(q?lora|peft)"
_SWITCH = Pattern(
    rf"(.*\.)?((use|enable|apply|with|do|is|add)_)?{_LORA}(_enabled?)?"
    rf"|(.*\.)?{_LORA}(_config|_args)?\.(enabled?|use|apply|active|on)"
)
_OPPOSITE_SWITCH = Pattern(rf"(.*\.)?((no|disable)_{_LORA}|(use_|do_)?full_(ft|(fine_?)?tun(e|ing)))")
_METHOD = Pattern(
    r"(.*\.)?(adapter|peft|((fine_?)?tun(e|er|ing)|train(ing)?|sft|ft|peft|adapter)(_(type|method|mode|strategy))?)"
)
_ANY_CHOICE = Pattern(r"(.*[._])?(type|method|mode|strategy)")
_WITH_LORA = Pattern(r"(q|rs|long|ada)?lora\+?|q?dora")
_WITHOUT = Pattern(r"full([-_ ]?(ft|model|param\w*|(fine[-_]?)?tun(e|ing)))?|fft|freeze")
# A finished adapter may be loaded and merged, and the whole model trained afterwards.
_OF_A_FINISHED_ADAPTER = Pattern(r"path|dir|file|ckpt|checkpoint|weights?$|scales?$|strength|merge")
_FROZEN_LAYERS = Pattern(r"freeze_(n_|first_|bottom_)?layers|(num|n)_(frozen|freeze)_layers")
_FREEZE = r"(?:freeze|frozen)"
_FROZEN_PART = Pattern(rf"(?:.*\.)?(?:{_FREEZE}_(\w+?)(?:dings?|s)?|(\w+)[._]{_FREEZE})")
_FROZEN_NAMES = Pattern(rf"(.*\.)?{_FREEZE}(_(modules|parts|prefixes|param(eter)?s|layers))?")
_HEAD = r"(head|classifier|last_layer|fc)"
_ONLY_THE_HEAD = Pattern(
    rf"(\w+_)?(linear[-_](prob(e|ing)|eval)|{_HEAD}[-_]only|only_((train|tune)_)?{_HEAD})|feature_extract(ion)?"
)
_TRAINED_PART = Pattern(r"(?:train|(?:fine_?)?tune|unfreeze)_(\w+)")
_WHOLE = Pattern(r"model|train(ing|er)?|(fine_?)?tun(e|ing)|config|args")
_NO_WEIGHTS = Pattern(
    r"seed|config|cfg|graph|data\w*|split|rng|random\w*|noise|mask|cache|env|dep|requirement"
)
_FROM_SCRATCH = Pattern(
    r"(\w+_)?(from_)?scratch|(use_)?rand(om)?_(init\w*|weights)|re_?init(iali[sz]e)?(_(weights|model))?"
    r"|no_pretrain(ed)?|config_only"
)
_PRETRAINED = Pattern(r"((use|load|from|is)_)?pretrained(_weights)?|load_weights")
FreezeRequest = int | list[str]
"""A number of first layers, or the words for some parts. An empty word stands for all but the head."""


def _plain(name: str) -> str:
    return name.lower().replace("-", "_")


def lora_switch(name: str, value: Any) -> bool | None:
    """Tell whether a key turns LoRA on or off. Returns None for a key that does neither."""
    name, choice = _plain(name), canonical(value)
    if _SWITCH.fullmatch(name) and choice in (True, False, None):
        return bool(choice)
    if _OPPOSITE_SWITCH.fullmatch(name):
        return False if choice is True else None
    if isinstance(choice, str) and (_METHOD.fullmatch(name) or _ANY_CHOICE.fullmatch(name)):
        if _WITH_LORA.fullmatch(choice):
            return True
        return False if _METHOD.fullmatch(name) and _WITHOUT.fullmatch(choice) else None
    return False if choice is None and re.fullmatch(r"(.*\.)?(adapter|peft)(_type|_method)?", name) else None


def may_choose_another_method(name: str, value: Any) -> bool:
    """Tell whether a key may pick a method other than LoRA, as `mode: full` or `peft_method: prefix` do."""
    name, choice = _plain(name), canonical(value)
    if not isinstance(choice, str) or _WITH_LORA.fullmatch(choice):
        return False
    other = _WITHOUT.fullmatch(choice) or re.match(
        r"linear|head|prefix|prompt|p[-_]?tuning|ia3|bitfit", choice
    )
    return bool(other and (_METHOD.fullmatch(name) or _ANY_CHOICE.fullmatch(name)) and "sched" not in name)


def shapes_new_lora(name: str, value: Any) -> bool:
    """Tell whether a key is an option that makes sense only if a LoRA adapter is trained."""
    name = _plain(name)
    is_loras = re.search(r"(^|\.)(lora_|(lora|peft)(_config|_args)?\.)", name)
    return bool(is_loras and canonical(value) and not _OF_A_FINISHED_ADAPTER.search(name.rpartition(".")[2]))


def starts_from_scratch(name: str, value: Any) -> bool:
    """Tell whether a key asks for new weights in the base model's architecture."""
    key, choice = _plain(name).rpartition(".")[2], canonical(value)
    if isinstance(choice, str):
        return key.startswith("init") and bool(re.fullmatch(r"(from_)?scratch|random", choice))
    return isinstance(choice, bool) and bool((_FROM_SCRATCH if choice else _PRETRAINED).fullmatch(key))


def _frozen_part(name: str, value: Any) -> str | None:
    """Name the part of the model that a key freezes, or return None if it freezes nothing.

    The name is empty where the value lists the parts, or nothing does.
    """
    if _FROZEN_NAMES.fullmatch(name) and not isinstance(value, bool):
        names = names_of(value) if canonical(value) else None
        return "" if names and not any(each.isdigit() for each in names) else None
    if not isinstance(value, bool):
        return None
    part = _FROZEN_PART.fullmatch(name)
    if part is None or _WHOLE.fullmatch(part[2] or ""):
        return "" if value and _FROZEN_NAMES.fullmatch(name) else None
    return None if _NO_WEIGHTS.fullmatch(part[1] or part[2]) else part[1] or part[2]


def freeze_request(name: str, value: Any) -> FreezeRequest | None:
    """Say what a key asks to leave untrained, or return None if it asks for no such thing."""
    name, choice = _plain(name), canonical(value)
    key = name.rpartition(".")[2]
    if type(value) is int and _FROZEN_LAYERS.fullmatch(key):
        return value if value > 0 else None
    if (part := _frozen_part(name, value)) is not None:
        return (names_of(value) or [part]) if value else None
    if value is False and (trained := _TRAINED_PART.fullmatch(key)):
        return [trained[1]]
    chosen = choice if isinstance(choice, str) and _ANY_CHOICE.fullmatch(name) else key * (value is True)
    return [""] if _ONLY_THE_HEAD.fullmatch(chosen) else None


def tuning_check(name: str, value: Any) -> CheckUse | None:
    """Choose the check for a key that freezes something or concerns LoRA, and is no known setting."""
    name = _plain(name)
    if type(value) is int and _FROZEN_LAYERS.fullmatch(name.rpartition(".")[2]):
        return use("frozen_layers")
    if (part := _frozen_part(name, value)) is not None:
        return use("frozen", part=part)
    if lora_switch(name, value) is not None:
        return use("lora_switch")
    return use("lora_unused") if shapes_new_lora(name, value) else None
