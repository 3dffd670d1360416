"""One row for each setting, in the module of its topic."""

from asrun_verify.settings.row import Setting
from asrun_verify.settings.table import (
    adapters,
    compute,
    data,
    evaluation,
    learning_rate,
    length,
    loss,
    model,
    optimizer,
    tokens,
)

_TOPICS = (adapters, compute, data, evaluation, learning_rate, length, loss, model, optimizer, tokens)
SETTINGS: dict[str, Setting] = {row.name: row for topic in _TOPICS for row in topic.ROWS}
_UNKNOWN = Setting("")


def row_of(setting: str | None) -> Setting:
    """Look up a setting's row. One that is not known gets a row with no checks, which compares plainly."""
    return SETTINGS.get(setting or "", _UNKNOWN)
