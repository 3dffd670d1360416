"""What the user set, gathered from wherever it was set, and written when the training begins."""

import os
import sys
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from asrun.probes.patching import log
from asrun.recorder.configs import with_content
from asrun_schema.evidence import Request, Resolved
from asrun_schema.manifest import Field, Origin, Source, Unpaired, Waived
from asrun_schema.values import pack
from asrun_verify.errors import CannotJudge
from asrun_verify.fields.from_config import load_config
from asrun_verify.fields.pairing import pairing_of, pairing_of_key
from asrun_verify.settings.names import is_about_training, setting_of, settings_of
from asrun_verify.settings.table import row_of
from asrun_verify.settings.waivers import waiver_of
from asrun_verify.values.compare import same
from asrun_verify.values.plain_data import plain_data

STANDARD = ("base_model", "chat_template", "loss_mask", "train_data", "eval_data", "loss", "weights")


@dataclass
class Ask:
    """One setting, as one place stated it."""

    name: str
    value: Any
    source: Source
    setting: str | None
    origin: Origin = "captured"
    waiver: str | None = None

    def field(self) -> Field:
        pairing = Waived(self.waiver) if self.waiver else pairing_of(self.setting, True, self.name)
        field = Field(
            self.name,
            pack(plain_data(self.value, self.name)),
            self.origin,
            self.source,
            pairing,
            self.setting,
        )
        field = with_content(field, self.value) if self.origin == "captured" else field
        if isinstance(field.pairing, Unpaired):
            return msgspec.structs.replace(field, pairing=pairing_of_key(field))
        return field


def ask(name: str, value: Any, where: str, origin: Origin = "captured", setting: str | None = None) -> Ask:
    return Ask(name, value, Source(where), setting or setting_of(name), origin)


keys: dict[str, Ask] = {}
"""Of config files."""
flags: dict[str, Ask] = {}
_config_files: set[str] = set()


def add_config(path: str) -> bool:
    """Whether the file is a config. It is read now, before the script can rewrite it."""
    if os.path.realpath(path) not in _config_files:
        try:
            values, source = load_config(path)
        except CannotJudge:
            return False
        _config_files.add(os.path.realpath(path))
        settings = settings_of(values)
        keys.update({name: Ask(name, value, source, settings[name]) for name, value in values.items()})
    return True


def named_files() -> list[str]:
    values = [each.value for each in (*keys.values(), *flags.values())]
    return [value for value in map(_as_path, values) if value and os.path.isfile(value)]


def _as_path(value: Any) -> str | None:
    return os.fspath(value) if isinstance(value, (str, os.PathLike)) else None


def value_of(setting: str, others: list[Ask]) -> Any:
    return next((each.value for each in _merged(others)[0] if each.setting == setting), None)


def write(others: list[Ask]) -> None:
    """`others` were passed to a framework or left at its defaults, in the order of their precedence."""
    asks, resolved = _merged(others)
    settings = {each.setting for each in asks}
    asks += [
        ask(name, None, "every run asks it", "default", name) for name in STANDARD if name not in settings
    ]
    for each in asks:
        with suppress(Exception):  # One value that cannot be read must not cost the other fields.
            log().write(Request(each.field()))
    for name, became in resolved:
        log().write(Resolved(name, became.field().value, became.source.where))


def _merged(others: list[Ask]) -> tuple[list[Ask], list[tuple[str, Ask]]]:
    """The command line outranks the config. What a framework then got under the same name is a resolved
    value."""
    asks = dict(flags)
    for key in keys.values():
        flag = next(
            (f for f in flags.values() if f.name == key.name or (f.setting and f.setting == key.setting)),
            None,
        )
        if flag is None and not any(word.lstrip("+").startswith(f"{key.name}=") for word in sys.argv[1:]):
            asks[key.name] = key
        else:
            asks.setdefault(
                key.name, Ask(key.name, key.value, key.source, None, waiver="the command line overrides it")
            )
    typed = {each.setting: each for each in asks.values() if each.setting and each.value is not None}
    plain = [each for each in asks.values() if is_about_training(each.name) and not waiver_of(each.name)]
    by_leaf = {each.name.rpartition(".")[2]: each for each in plain if not each.setting and not each.waiver}
    taken, resolved = set(typed), []
    for other in others:
        first = typed.get(other.setting or "") or asks.get(other.name) or by_leaf.get(other.name)
        if (
            first
            and first.name.rpartition(".")[2] == other.name.rpartition(".")[2]
            and other.value is not None
        ):
            if other.origin == "captured" or not row_of(other.setting).script_may_apply:
                resolved.append((first.name, other))
        elif other.name not in asks and _adds_something(other, first, taken):
            asks[other.name] = other
            taken.add(other.setting or other.name)
    return list(asks.values()), resolved


def _adds_something(other: Ask, first: Ask | None, taken: set[str]) -> bool:
    """Under another name, a key may have been converted, as a global batch size is: both are then judged."""
    if other.setting not in taken:
        return True
    return (
        first is not None
        and other.origin == "captured"
        and not same(plain_data(first.value), plain_data(other.value), 1e-9)
    )
