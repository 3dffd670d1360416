"""Tells what a user set from what was left at the default of transformers, TRL or PEFT."""

from collections.abc import Mapping
from typing import Any

from asrun_verify.settings.row import UNSET, Setting
from asrun_verify.settings.table import SETTINGS
from asrun_verify.values.compare import same
from asrun_verify.values.numbers import number

_FEWEST_LEFT_ALONE, _SHARE_LEFT_ALONE = 45, 0.45
_TRL_RATES = {"SFTConfig": 2e-5, "DPOConfig": 1e-6, "GRPOConfig": 1e-6, "KTOConfig": 1e-6}
_WITH_DEFAULTS = {name: row for name, row in SETTINGS.items() if row.defaults is not None}
# Arguments that are no setting, or that one release has under another name.
_OTHERS = [
    *(Setting(name, defaults=UNSET) for name in ("push_to_hub", "activation_offloading", "rpo_alpha")),
    *(Setting(name, defaults=UNSET) for name in ("max_seq_length", "label_smoothing")),
    Setting("evaluation_strategy", defaults=["no", None]),
    Setting("ddp_timeout", defaults=[1800]),
    Setting("max_prompt_length", defaults=[512, None]),
    SETTINGS["gradient_checkpointing"]._replace(name="activation_checkpointing"),
    SETTINGS["gradient_checkpointing_kwargs"]._replace(name="activation_checkpointing_kwargs"),
]

ARGUMENTS = {row.name: row for row in [*_WITH_DEFAULTS.values(), *_OTHERS] if "." not in row.name}
"""Trainer's arguments that mean the same in every subclass and launcher."""
LORA = {name.removeprefix("lora."): row for name, row in _WITH_DEFAULTS.items() if name.startswith("lora.")}


def is_default_argument(kind: str, name: str, value: Any) -> bool:
    """Tell whether an argument of the class `kind` is at its default. An unknown one counts as being so."""
    if name == "learning_rate" and kind in _TRL_RATES:
        return same(value, _TRL_RATES[kind])
    if (row := ARGUMENTS.get(name)) is None:
        return True
    known = [*(row.defaults or ()), *(row.trl_defaults if kind.endswith("Config") else ())]
    return (not value and not row.defaults) or any(same(value, default) for default in known)


def is_left_alone(name: str, value: Any) -> bool:
    """Tell whether a key of a dump is at its default, or is empty where the default is not known."""
    return is_default_argument("", name, value) if name in ARGUMENTS else not value


def is_dump(values: Mapping[str, Any]) -> bool:
    """Tell whether a program wrote out all its arguments. People do not write dozens that are unset."""
    left = [name for name, value in values.items() if is_left_alone(name, value)]
    of_lightning = sum(name.startswith("trainer.") and values[name] is None for name in left)
    return len(left) >= max(_FEWEST_LEFT_ALONE, _SHARE_LEFT_ALONE * len(values)) or of_lightning >= 25


def is_default_in_lora(name: str, value: Any) -> bool:
    if name == "layers_to_transform":
        return value in (None, [])
    defaults = LORA[name].defaults
    return same(value, defaults[0]) if defaults else not value or number(value) == 0
