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
_WORDS = {"true": True, "yes": True, "all": True, "false": False, "no": False, "none": None, "null": None}
_RENAMED = {"chunked_nll": "nll", "bfd-requeue": "bfd_split", "adamw_8bit": "adamw_bnb_8bit", "ffd": "bfd"}
_FEWEST_SHORTENED = 20  # PEFT shortens a list of this many targets to the endings that they share.


def always(*_: Any) -> bool:
    return True


def never(*_: Any) -> bool:
    return False


def canonical(value: Any) -> Any:
    """YAML reads `no` as false, enums are spelled in either case, and one item stands for a list of it."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, str) and number(value) is None:
        word = re.sub(r"^[A-Z]\w+(Type|Strategy|Names)\.", "", value).lower()
        return _WORDS.get(word, _RENAMED.get(word, dtype_of(word) or word))
    return None if value in ({}, []) else value


def is_equal(asked: Any, seen: Any) -> bool:
    if isinstance(asked, str) and isinstance(seen, str):
        return asked.lower() == seen.lower()
    return same(asked, seen, 1e-3)


def roughly(asked: Any, seen: Any) -> bool:
    """For a value that is read from gradients, which may be in half precision."""
    return same(asked, seen, 0.02)


def is_switch(asked: Any, seen: Any) -> bool:
    return bool(bool(asked) == seen)


def has_options(asked: Any, seen: Any) -> bool:
    return isinstance(asked, dict) and all(is_equal(value, seen.get(key)) for key, value in asked.items())


def other_options(asked: Any) -> Any:
    return {key: another(value) for key, value in asked.items()}


def has_count(asked: Any, seen: Any) -> bool:
    """A number, a list or mapping of that many items, or a mapping that holds such a list."""
    lists = isinstance(asked, dict) and all(isinstance(value, list) for value in asked.values())
    if lists and seen in map(len, asked.values()):
        return True
    return same(len(asked) if isinstance(asked, (list, dict)) else asked, seen)


def divides(asked: Any, widths: Any) -> bool:
    multiple = count(asked)
    return multiple is not None and multiple > 0 and widths[0] % multiple == 0


def same_names(asked: Any, seen: Any) -> bool:
    both_lists = isinstance(asked, list) and isinstance(seen, list)
    return both_lists and sorted(map(str, asked)) == sorted(map(str, seen))


def same_path(asked: Any, seen: Any) -> bool:
    """A framework may make a path absolute, or put a hub's name under its cache."""
    parts = PurePath(str(asked)).parts
    return bool(parts) and PurePath(str(seen)).parts[-len(parts) :] == parts


def switched_on(_asked: Any, resolved: Any) -> bool:
    return resolved is True


def switched_off(_asked: Any, resolved: Any) -> bool:
    return resolved is False


def when_not_positive(asked: Any, _resolved: Any) -> bool:
    return (number(asked) or 0) <= 0


def is_blanked(_asked: Any, resolved: Any) -> bool:
    """`TrainingArguments.to_dict()` hides whatever is called a token."""
    return str(resolved).endswith("_TOKEN>")


def is_launchers_optimizer(asked: Any, _resolved: Any) -> bool:
    """A launcher builds an optimizer that Trainer has no name for itself, and leaves the argument alone."""
    return not _TRAINER_OPTIMIZER.fullmatch(str(canonical(asked)))


def is_launchers_schedule(asked: Any, _resolved: Any) -> bool:
    return str(canonical(asked)) not in (*SCHEDULES, *FOLLOW_A_METRIC)


def covers_modules(asked: Any, resolved: Any) -> bool:
    """Frameworks add modules to a list, spell out their paths, or turn it into a pattern."""
    names, found = lora.names_of(asked), lora.names_of(resolved)
    if not asked or lora.is_every_linear(asked) or Content in (type(asked), type(resolved)):
        return True
    if names is None or found is None:
        return names is not None and isinstance(resolved, str)
    return len(names) >= _FEWEST_SHORTENED or all(any(lora.is_named(n, f) for f in found) for n in names)
