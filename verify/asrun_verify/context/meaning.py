"""Works out what a configured value means, where a framework gives it another meaning, as for `fa2` or
`chatml`.
"""

from typing import Any

from asrun_schema.manifest import Field, Paired
from asrun_schema.values import unpack

MEANS = "means"
"""The id of the check that holds such a meaning."""


def meant_by(field: Field) -> Any:
    first = field.pairing.checks[0] if isinstance(field.pairing, Paired) else None
    return unpack(first.params.get("value") if first and first.id == MEANS else field.value)
