"""Which setting a config's key stands for."""

from collections import Counter
from collections.abc import Container, Mapping
from typing import Any

from asrun_verify.settings.table import SETTINGS
from asrun_verify.values.numbers import number
from asrun_verify.values.patterns import Pattern

_SETTINGS = {
    name: row.name
    for row in SETTINGS.values()
    if not row.only_if_meant
    for name in f"{row.name} {row.aliases} {row.loose_aliases}".split()
}
_LOOSE = {name for row in SETTINGS.values() for name in row.loose_aliases.split()}
_IN_LORA = {"rank": "r", "alpha": "lora_alpha", "dropout": "lora_dropout", "targets": "target_modules"}
_LORA_SECTION = Pattern(r"(lora|peft|adapter)(_config|_args)?")
# A key in any other section may mean anything: `eval.batch_size`, `discriminator.lr`, `augment.eps`.
_TRAINING_SECTION = Pattern(
    r"(train(ing|er)?|sft|dpo|fit|run|finetune|optim(izer|ization)?|(lr_)?scheduler|data(set|module|loader)?|loader"
    r"|train_(data_?)?loader"
    r"|solver|optim_wrapper|model|module|tokenizer|hyper_?param(eter)?s|h?params|config|args|init|general|common|experiment|logging)"
    r"(_?(args|arguments|config|params|kwargs))?"
)
# These keys are ambiguous under data.* and model.*: `data.seed`, `model.steps`.
_PART_SECTION = Pattern(r"((train_)?(data(set|module|loader)?|loader)|tokenizer|model)(_\w+)?")
_AMBIGUOUS = Pattern(
    r"(random_)?seed|steps|weights|loss|schedule|beta[12s]|top_k|max_norm"
    r"|momentum|gamma|step_size|decay_rate|b[12]"
)
_OPTIMIZER_SECTION = Pattern(r"(optim(izer|ization)?|solver)(_\w+)?")
_SCHEDULER_SECTION = Pattern(r"(lr_)?scheduler(_\w+)?")
_IN_SCHEDULER = {"factor": "lr_decay_factor", "steps": None, "epochs": None}
_ARGUMENTS_OF_A_CLASS = ("init_args", "params", "args", "kwargs")
_NAMED_BY_SECTION = {
    **dict.fromkeys(["optim", "optimizer"], "optim"),
    **dict.fromkeys(["scheduler", "lr_scheduler"], "lr_scheduler_type"),
}
_ONE_VALUE = Pattern(r".*(_kwargs|_pattern|deepspeed|fsdp_config|accelerator_config)")


def is_one_value(name: str) -> bool:
    """Tell whether a mapping under this key is a single setting's value rather than a section."""
    return bool(_ONE_VALUE.fullmatch(name)) and setting_of(name) is not None


def asks_nothing(value: Any) -> bool:
    """Tell whether a value is null, `auto`, or OmegaConf's missing value or an unresolved interpolation."""
    return value is None or (isinstance(value, str) and (value in ("auto", "???") or "${" in value))


def _parts(name: str) -> tuple[list[str], str]:
    """Split a name into its sections and its key. `optimizer.init_args.eps` is the optimizer's `eps`."""
    *sections, key = name.lower().replace("-", "_").split(".")
    return sections[:1] + [each for each in sections[1:] if each not in _ARGUMENTS_OF_A_CLASS], key


def is_about_training(name: str) -> bool:
    """Tell whether a key lies where a config keeps what it passes to the trainer."""
    sections, key = _parts(name)
    if _AMBIGUOUS.fullmatch(key) and sections and _PART_SECTION.fullmatch(sections[-1]):
        return False
    if key == "steps" and sections and sections[-1].startswith(("logging", "solver")):
        return False
    return all(map(_TRAINING_SECTION.fullmatch, sections))


def setting_of(name: str) -> str | None:
    """Find the known setting that a key stands for, by its name and its section."""
    sections, key = _parts(name)
    if sections and _LORA_SECTION.fullmatch(sections[-1]):
        known = _SETTINGS.get(key, "")
        return known if known.startswith("lora.") else "lora." + _IN_LORA.get(key, key)
    if not is_about_training(name):
        return None
    if key in ("name", "type", "_target_", "class_path") and sections:
        return _NAMED_BY_SECTION.get(sections[-1])
    if key == "eps" and not (sections and sections[-1].startswith("optim")):
        return None
    if key in _IN_SCHEDULER and sections and _SCHEDULER_SECTION.fullmatch(sections[-1]):
        return _SETTINGS.get(_IN_SCHEDULER[key] or "")
    return _SETTINGS.get(key)


def is_loose(name: str) -> bool:
    """Tell whether a key means something else beside a more exact one, as MoCo's `momentum` does."""
    sections, key = _parts(name)
    if key == "momentum":
        return not (sections and _OPTIMIZER_SECTION.fullmatch(sections[-1]))
    return key in _LOOSE


def settings_of(values: Mapping[str, Any]) -> dict[str, str | None]:
    """Find each key's setting. Keys that claim one setting with different values get none."""
    settings = {name: setting_of(name) for name in values}
    stated = {name: setting for name, setting in settings.items() if not asks_nothing(values[name])}
    exact = {setting for name, setting in stated.items() if not is_loose(name)}
    for name, setting in settings.items():
        outranked = is_loose(name) and setting in exact
        if outranked or (name not in stated and setting in stated.values()):
            settings[name] = None
    claims = Counter(
        setting
        for setting, _ in {(settings[name], repr(number(value) or value)) for name, value in values.items()}
    )
    return {name: setting if claims[setting] == 1 else None for name, setting in settings.items()}


def default_name(setting: str, keys: Container[str]) -> str:
    """Name the field of a setting that is checked in every run.

    It goes by `run.<setting>` if the user has a key of that name, such as `--loss focal`, with another
    meaning.
    """
    return f"run.{setting}" if setting in keys else setting
