"""Whether a framework's version of a value is the configured one, or a rewriting that it documents."""

import re
from typing import Any

from asrun_schema.values import Content
from asrun_verify.settings.comparisons import canonical
from asrun_verify.settings.naming.aliases import asks_nothing
from asrun_verify.settings.naming.purposes import is_filled_in
from asrun_verify.settings.table import row_of
from asrun_verify.values.compare import same
from asrun_verify.values.plain_data import is_hidden

_OFF_WITHOUT_THE_DEVICE = ("dataloader_pin_memory", "tpu_metrics_debug")


def is_rewrite(setting: str, configured: Any, resolved: Any) -> bool:
    if (
        asks_nothing(configured)
        or same(configured, resolved, 1e-9)
        or is_hidden(configured)
        or is_hidden(resolved)
    ):
        return True
    if is_filled_in(setting) or (setting in _OFF_WITHOUT_THE_DEVICE and resolved is False):
        return True
    if setting == "chat_template" and isinstance(configured, str) and re.fullmatch(r"[\w.-]+", configured):
        return True  # A template's name, which the framework looks up.
    if isinstance(resolved, bool) and configured in (0, 1):
        configured = bool(configured)
    if same(canonical(configured), canonical(resolved), 1e-9) or _is_filled_up(configured, resolved):
        return True
    return row_of(setting).rewritten(configured, resolved)


def _is_filled_up(configured: Any, resolved: Any) -> bool:
    """Tell whether options only gained their defaults. They may be given as JSON or as the path of a file."""
    if isinstance(configured, dict) and isinstance(resolved, dict):
        return all(
            key in resolved and is_rewrite(key, value, resolved[key]) for key, value in configured.items()
        )
    return isinstance(resolved, dict) and (isinstance(configured, (str, Content)) or not configured)
