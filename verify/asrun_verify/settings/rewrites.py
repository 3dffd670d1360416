"""Whether a framework's version of a value is the configured one, or a rewriting that it documents."""

import re
from typing import Any

from asrun_schema.values import Content
from asrun_verify.settings.comparisons import canonical
from asrun_verify.settings.names import asks_nothing
from asrun_verify.settings.table import row_of
from asrun_verify.values.compare import same
from asrun_verify.values.plain_data import is_hidden

# Keys with no row, which are expanded, looked up, or filled in from the machine.
_FILLED_IN = re.compile(
    r"logging_dir|run_name|report_to|debug|disable_tqdm|local_rank|hub_model_id|ref_model_init_kwargs"
    r"|half_precision_backend"
    r"|lora\.(peft_type|peft_version|base_model_name_or_path|revision|auto_mapping|\w+_config|use_bdlora)"
)
_OFF_WITHOUT_THE_DEVICE = ("dataloader_pin_memory", "tpu_metrics_debug")


def is_rewrite(setting: str, asked: Any, resolved: Any) -> bool:
    if asks_nothing(asked) or same(asked, resolved, 1e-9) or is_hidden(asked) or is_hidden(resolved):
        return True
    if _FILLED_IN.fullmatch(setting) or (setting in _OFF_WITHOUT_THE_DEVICE and resolved is False):
        return True
    if setting == "chat_template" and isinstance(asked, str) and re.fullmatch(r"[\w.-]+", asked):
        return True  # A template's name, which the framework looks up.
    if isinstance(resolved, bool) and asked in (0, 1):
        asked = bool(asked)
    if same(canonical(asked), canonical(resolved), 1e-9) or _is_filled_up(asked, resolved):
        return True
    return row_of(setting).rewritten(asked, resolved)


def _is_filled_up(asked: Any, resolved: Any) -> bool:
    """Options are filled up with defaults, and may be given as JSON or as the path of a file."""
    if isinstance(asked, dict) and isinstance(resolved, dict):
        return all(key in resolved and is_rewrite(key, value, resolved[key]) for key, value in asked.items())
    return isinstance(resolved, dict) and (isinstance(asked, (str, Content)) or not asked)
