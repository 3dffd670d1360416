"""One configured value, and how it becomes a field."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from asrun.recorder.configs import with_content
from asrun_schema.manifest import Field, Origin, Paired, Pairing, Source, Unpaired, Waived
from asrun_schema.values import pack
from asrun_verify.errors import Unreadable
from asrun_verify.fields.pairing import pairing_by, pairing_of_key, pairing_or_waiver, with_meaning
from asrun_verify.readers.documents import reader_for
from asrun_verify.settings.naming.aliases import setting_of
from asrun_verify.settings.row import CheckUse
from asrun_verify.settings.table import row_of
from asrun_verify.topics.generic.effective_value import InForce
from asrun_verify.values.numbers import number
from asrun_verify.values.plain_data import plain_data

UNNAMED = "unnamed_argument"
AS_TYPED: Any = object()


class Meaning(NamedTuple):
    """What one of a framework's own keys stands for. With nothing given, it is no known setting."""

    setting: str | None = None
    value: Any = AS_TYPED
    """The value in the setting's terms, such as `flash_attention_2` for `fa2`."""
    waiver: str | None = None
    checks: Sequence[str | CheckUse] = ()
    """The checks to use in place of the setting's own."""


def rate_multiple(user_set: dict[str, Any], key: str) -> Meaning:
    """Describe a key that runs some parameters at a multiple of the learning rate, as LoRA+ does."""
    rate, factor = number(user_set.get("learning_rate")), number(user_set.get(key))
    return Meaning(value=rate * factor, checks=["step_rate"]) if rate and factor else Meaning()


@dataclass
class SettingRequest:
    """One setting, as one place stated it."""

    name: str
    value: Any
    source: Source
    setting: str | None
    origin: Origin = "captured"
    waiver: str | None = None
    unnamed: bool = False
    """Whether it is an argument with no flag, which nothing can observe in use unless it names a file."""
    meaning: Meaning = Meaning()  # noqa: RUF009 - it is a tuple
    is_library_argument: bool = False
    """Whether it was seen as an argument of a library, and not on the command line or in a config."""

    @property
    def meant(self) -> Any:
        """The value that the checks judge: the framework's meaning of it, or the content of its file."""
        if self.meaning.value is not AS_TYPED:
            return self.meaning.value
        if row_of(self.setting).may_be_a_file and isinstance(self.value, (str, Path)):
            with suppress(OSError, ValueError, Unreadable):
                return reader_for(str(self.value))(Path(self.value).read_bytes())
        return self.value

    def mean(self, meaning: Meaning) -> None:
        """Take on the meaning that a framework gives the key."""
        self.meaning, self.setting, self.waiver = meaning, meaning.setting, self.waiver or meaning.waiver

    def _pairing(self) -> Pairing:
        if self.waiver:
            return Waived(self.waiver)
        checks = self.meaning.checks
        if checks:
            pairing = pairing_by(checks)
        else:
            pairing = pairing_or_waiver(self.name, self.value, self.setting, True, self.is_library_argument)
        return (
            pairing if self.meant is self.value else with_meaning(pairing, plain_data(self.meant, self.name))
        )

    def field(self) -> Field:
        field = Field(
            self.name,
            pack(plain_data(self.value, self.name)),
            self.origin,
            self.source,
            self._pairing(),
            self.setting,
        )
        field = with_content(field, self.value) if self.origin == "captured" else field
        if isinstance(field.pairing, Unpaired):
            field = msgspec.structs.replace(field, pairing=pairing_of_key(field))
        if isinstance(field.pairing, Unpaired) and self.unnamed:
            return msgspec.structs.replace(field, pairing=Paired([InForce(of=UNNAMED).ref()]))
        return field


def request(
    name: str, value: Any, where: str, origin: Origin = "captured", setting: str | None = None
) -> SettingRequest:
    """Describe an argument that a library was given, or its default."""
    setting = setting or setting_of(name)
    return SettingRequest(name, value, Source(where), setting, origin, is_library_argument=True)
