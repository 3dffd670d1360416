"""The ways in which a row compares a configured value with what was seen, or with what it became."""

import re
from pathlib import PurePath
from typing import Any

from asrun_schema.values import Content
from asrun_verify.artifacts import lora
from asrun_verify.values.compare import another, same
from asrun_verify.values.dtypes import dtype_of
from asrun_verify.values.numbers import count, number
from asrun_verify.values.schedules import FOLLOW_A_METRIC, SCHEDULES

_TRAINER_OPTIMIZER = re.compile(r"(paged_)?(adamw|lion)_(torch|hf|apex|bnb|\d+bit)\w*|adafactor|sgd|adagrad")
_CONSTANTS = {"true": True, "yes": True, "all": True, "false": False, "no": False, "none": None, "null": None}
_RENAMED = {"chunked_nll": "nll", "bfd-requeue": "bfd_split", "adamw_8bit": "adamw_bnb_8bit", "ffd": "bfd"}
_FEWEST_SHORTENED = 20  # PEFT shortens a list of this many targets to the endings that they share.


def always(*_: Any) -> bool:
    return True


def never(*_: Any) -> bool:
    return False


def canonical(value: Any) -> Any:
    """Bring the spellings of one value to one form.

    YAML reads `no` as false, enums are spelled in either case, and one item stands for a list of it.
    """
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, str) and number(value) is None:
        text = re.sub(r"^[A-Z]\w+(Type|Strategy|Names)\.", "", value).lower()
        return _CONSTANTS.get(text, _RENAMED.get(text, dtype_of(text) or text))
    return None if value in ({}, []) else value


def is_equal(configured: Any, seen: Any) -> bool:
    if isinstance(configured, str) and isinstance(seen, str):
        return configured.lower() == seen.lower()
    return same(configured, seen, 1e-3)


def roughly(configured: Any, seen: Any) -> bool:
    """Compare to within 2%, for a value that is read from gradients, which may be in half precision."""
    return same(configured, seen, 0.02)


def is_switch(configured: Any, seen: Any) -> bool:
    return bool(bool(configured) == seen)


def has_options(configured: Any, seen: Any) -> bool:
    return isinstance(configured, dict) and all(
        is_equal(value, seen.get(key)) for key, value in configured.items()
    )


def other_options(configured: Any) -> Any:
    return {key: another(value) for key, value in configured.items()}


def has_count(configured: Any, seen: Any) -> bool:
    """Compare a count with a number, or with the length of a list, a mapping or a list in a mapping."""
    lists = isinstance(configured, dict) and all(isinstance(value, list) for value in configured.values())
    if lists and seen in map(len, configured.values()):
        return True
    return same(len(configured) if isinstance(configured, (list, dict)) else configured, seen)


def divides(configured: Any, widths: Any) -> bool:
    multiple = count(configured)
    return multiple is not None and multiple > 0 and widths[0] % multiple == 0


def same_names(configured: Any, seen: Any) -> bool:
    both_lists = isinstance(configured, list) and isinstance(seen, list)
    return both_lists and sorted(map(str, configured)) == sorted(map(str, seen))


def same_path(configured: Any, seen: Any) -> bool:
    """Compare the ends of two paths: a framework may make one absolute, or put a hub's name in its cache."""
    parts = PurePath(str(configured)).parts
    return bool(parts) and PurePath(str(seen)).parts[-len(parts) :] == parts


def switched_on(_configured: Any, resolved: Any) -> bool:
    return resolved is True


def switched_off(_configured: Any, resolved: Any) -> bool:
    return resolved is False


def when_not_positive(configured: Any, _resolved: Any) -> bool:
    return (number(configured) or 0) <= 0


def is_blanked(_configured: Any, resolved: Any) -> bool:
    """Tell whether `TrainingArguments.to_dict()` hid the value, as it does whatever is called a token."""
    return str(resolved).endswith("_TOKEN>")


def is_launchers_optimizer(configured: Any, _resolved: Any) -> bool:
    """Tell whether Trainer has no such optimizer, so that a launcher builds it and leaves the argument."""
    return not _TRAINER_OPTIMIZER.fullmatch(str(canonical(configured)))


def is_launchers_schedule(configured: Any, _resolved: Any) -> bool:
    return str(canonical(configured)) not in (*SCHEDULES, *FOLLOW_A_METRIC)


def covers_modules(configured: Any, resolved: Any) -> bool:
    """Tell whether the resolved modules include the configured ones.

    Frameworks add modules to a list, spell out their paths, or turn the list into a pattern.
    """
    names, found = lora.names_of(configured), lora.names_of(resolved)
    if not configured or lora.is_every_linear(configured) or Content in (type(configured), type(resolved)):
        return True
    if names is None or found is None:
        return names is not None and isinstance(resolved, str)
    return len(names) >= _FEWEST_SHORTENED or all(any(lora.is_named(n, f) for f in found) for n in names)
