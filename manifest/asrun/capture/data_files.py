"""Tells a file of examples from a config in the same format, by what it holds."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from asrun_verify.settings.naming.aliases import setting_of
from asrun_verify.values.harmless import is_a_sentence
from asrun_verify.values.plain_words import is_a_path

_MOSTLY = 2 / 3
_FEWEST_SETTINGS = 2
_FEWEST_ROWS = 3
_FEWEST_ENTRIES = 5


def holds_data(values: Mapping[str, Any]) -> bool:
    """Tell whether a file's flat keys hold mostly lists, rows and sentences, and next to no known setting."""
    if sum(setting_of(name) is not None for name in values) >= _FEWEST_SETTINGS:
        return False
    if _is_one_column(values):
        return True
    # Rows may also be sections that all have the same keys, as in `q1.text`, `q2.text`.
    columns = Counter(name.rpartition(".")[2] for name in values if "." in name)
    sizes = {name: _size(value) for name, value in values.items()}
    data = (
        name
        for name, value in values.items()
        if _is_data(value) or is_a_sentence(name, 2) or columns[name.rpartition(".")[2]] >= _FEWEST_ROWS
    )
    return sum(map(sizes.__getitem__, data)) >= _MOSTLY * sum(sizes.values())


def _is_one_column(values: Mapping[str, Any]) -> bool:
    """Tell whether many keys all have one kind of value, as words that are mapped to their labels do."""
    found = list(values.values())
    if len(found) < _FEWEST_ENTRIES or any(map(setting_of, values)) or len({*map(type, found)}) > 1:
        return False
    if isinstance(found[0], str):
        return not any(map(is_a_path, found))
    lengths = {len(str(each)) for each in found}  # Labels repeat, and ids or codes have one length.
    return 2 * len({*map(repr, found)}) <= len(found) or (len(lengths) == 1 and min(lengths) > 3)


def _is_data(value: Any) -> bool:
    if isinstance(value, list):
        has_rows = len(value) >= _FEWEST_ROWS or sum(isinstance(item, (list, Mapping)) for item in value) > 1
        return has_rows or any(_is_data(item) or is_a_sentence(str(item), 2) for item in value)
    return (
        any(map(_is_data, [*value, *value.values()]))
        if isinstance(value, Mapping)
        else (isinstance(value, str) and is_a_sentence(value))
    )


def _size(value: Any) -> int:
    """Count the numbers and the words in a value."""
    if isinstance(value, (list, Mapping)):
        return sum(map(_size, value.values() if isinstance(value, Mapping) else value))
    return len(value.split()) if isinstance(value, str) else 1
