"""The check that suits a key which is no known setting, by the form of its name and the type of its value."""

from typing import Any

from asrun_schema.values import Content
from asrun_verify.settings.naming.paths import is_folder
from asrun_verify.settings.naming.tuning import tuning_check
from asrun_verify.settings.row import CheckUse, use
from asrun_verify.values.numbers import number
from asrun_verify.values.patterns import Pattern

_PART = (
    r"(head|classifier|backbone|encoder|decoder|embed(ding)?s?|lora|adapter|projector|vision|text|bert"
    r"|critic|actor|generator|discriminator|d|g|muon|adamw?|sparse|dense)"
)
_RATE_OF_A_PART = Pattern(rf"{_PART}_(lr|learning_rate)|(lr|learning_rate)_{_PART}")
_DROPOUT = Pattern(r"\w*(dropout(_prob|_rate)?|pdrop)")
_OPTIMIZER_OPTIONS = ("history_size", "max_iter", "ns_steps", "rho")


def suggested_check(name: str, value: Any) -> CheckUse | None:
    """Choose a check for a path, a dropout, one part's learning rate, an optimizer's option or a freeze."""
    key = name.rpartition(".")[2].lower()
    may_be_a_place = isinstance(value, str) and (
        is_folder(key) or (key == "output" and number(value) is None)
    )
    if may_be_a_place or (isinstance(value, Content) and value.name):
        return use("file_read")
    if isinstance(value, float) and _DROPOUT.fullmatch(key):
        return use("dropout_active")
    if number(value) and _RATE_OF_A_PART.fullmatch(key):
        return use("step_rate")
    if key in ("base_lr", "blr") and number(value):
        return use("step_rate", may_be_scaled=True)
    if key in _OPTIMIZER_OPTIONS and isinstance(value, (int, float)):
        return use("step_option", key=key)
    return tuning_check(name, value)
