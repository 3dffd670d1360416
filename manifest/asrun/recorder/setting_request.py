"""One configured value, and how it becomes a field."""

from dataclasses import dataclass
from typing import Any

import msgspec

from asrun.recorder.configs import with_content
from asrun_schema.manifest import Field, Origin, Paired, Source, Unpaired, Waived
from asrun_schema.values import pack
from asrun_verify.checks.generic.effective_value import InForce
from asrun_verify.fields.pairing import pairing_of, pairing_of_key
from asrun_verify.settings.names import setting_of
from asrun_verify.values.plain_data import plain_data

UNNAMED = "unnamed_argument"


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
    """A bare word of the command line: nothing can observe it in use, unless it names a file."""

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
            field = msgspec.structs.replace(field, pairing=pairing_of_key(field))
        if isinstance(field.pairing, Unpaired) and self.unnamed:
            return msgspec.structs.replace(field, pairing=Paired([InForce(of=UNNAMED).ref()]))
        return field


def request(
    name: str, value: Any, where: str, origin: Origin = "captured", setting: str | None = None
) -> SettingRequest:
    return SettingRequest(name, value, Source(where), setting or setting_of(name), origin)
