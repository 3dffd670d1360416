"""OmegaConf's `${other.key}`, on flat keys. Resolvers, which can run code, are left as they are."""

import re
from typing import Any

from asrun_verify.values.secret_names import is_secret
from asrun_verify.values.secrets import REDACTED

_REFERENCE = re.compile(r"\$\{\s*(\.*)([\w.-]+)\s*\}")
_LONGEST_CHAIN = 8
_SHORTEST_SECRET = 6
_LONGEST_TEXT = 10_000


def interpolated(values: dict[str, Any]) -> dict[str, Any]:
    """Replace each reference with the value of the key that it names."""
    for _ in range(_LONGEST_CHAIN):
        earlier, values = values, {name: _filled(name, value, values) for name, value in values.items()}
        if all(values[name] is earlier[name] for name in values):
            break
    return _without_copied_secrets(values)


def _without_copied_secrets(values: dict[str, Any]) -> dict[str, Any]:
    """Hide a credential in every other key that has it, as a reference or a YAML alias gives it one."""
    texts = {name: value for name, value in values.items() if isinstance(value, str)}
    secrets = {
        name: text for name, text in texts.items() if len(text) >= _SHORTEST_SECRET and is_secret(name, text)
    }
    if not secrets:
        return values
    copy = re.compile(rf"(?<![\w/.-])({'|'.join(map(re.escape, secrets.values()))})(?![\w/.-])")

    def hidden(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(hidden, value))
        return copy.sub(REDACTED, value) if isinstance(value, str) else value

    return {name: value if name in secrets else hidden(value) for name, value in values.items()}


def _filled(name: str, value: Any, values: dict[str, Any]) -> Any:
    if isinstance(value, list) and any(map(_refers, value)):
        return [_filled(f"{name}.0", item, values) if _refers(item) else item for item in value]
    if not _refers(value):
        return value
    if whole := _REFERENCE.fullmatch(value):
        return _target(name, whole, values, (bool, int, float, str, list, type(None)))
    filled = _REFERENCE.sub(lambda part: str(_target(name, part, values, (int, float, str))), value)
    return filled if filled != value and len(filled) <= _LONGEST_TEXT else value


def _refers(value: Any) -> bool:
    return isinstance(value, str) and "${" in value and len(value) <= _LONGEST_TEXT


def _target(name: str, reference: re.Match[str], values: dict[str, Any], kinds: tuple[type, ...]) -> Any:
    """Look up the value that a reference names, or return the reference if there is none of these kinds.

    One leading dot is the key's own section, and each further one goes up.
    """
    dots, key = reference.groups()
    target = ".".join([*name.split(".")[: -len(dots)], key]) if dots else key
    value = values.get(target, reference[0])
    return value if isinstance(value, kinds) and not _refers(value) else reference[0]
