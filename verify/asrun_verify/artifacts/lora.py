"""Works out which modules LoRA's settings select, and what an adapter's tensors say was adapted."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from asrun_verify.errors import Unobserved

PREFIX = "base_model.model."
_PART = re.compile(r"(.*?)\.lora_(?:embedding_)?(A|B|magnitude_vector)(?:\.(?!bias$).*)?", re.DOTALL)
_DOWN_UP = re.compile(r"(.*?)[._]lora(?:_linear_layer)?[._](down|up)\.weight", re.DOTALL)
"""As kohya and older diffusers name A and B."""
_LAYER = re.compile(r"\.(\d{1,9})\.")
_COUNTS = re.compile(r"\{[\s0]*(\d{1,9})")
_MOST_COPIES = 10_000
_SECONDS_FOR_A_MATCH = 0.5
_TOO_COSTLY = "a pattern of modules repeats too much to be matched in bounded time"


def part_of(tensor_name: str) -> tuple[str, str] | None:
    """Split a LoRA tensor's name into the base model's module and `A`, `B` or `magnitude_vector`. Return None
    for any other tensor.
    """
    match = _PART.fullmatch(tensor_name.removeprefix(PREFIX)) if ".lora_" in tensor_name else None
    if match is None and "lora" in tensor_name and (other := _DOWN_UP.fullmatch(tensor_name)):
        return other[1], "A" if other[2] == "down" else "B"
    return (match[1], match[2]) if match else None


def names_of(value: Any) -> list[str] | None:
    """Read a list of modules, which LLaMA-Factory spells with commas.

    Return None for a regular expression.
    """
    if isinstance(value, (list, tuple, set)):
        return [str(name) for name in value]
    if isinstance(value, str) and re.fullmatch(r"[\w, ]+", value):
        return [name.strip() for name in value.split(",")]
    return None


def is_every_linear(targets: Any) -> bool:
    return targets in ("all-linear", "all", ["all-linear"], ["all"])


def is_named(name: str, module: str) -> bool:
    return module == name or module.endswith("." + name)


def matches(targets: Any, module: str) -> bool:
    """Tell whether the targets select a module.

    A list names the ends of modules' paths. A text is a regular expression for the whole path.
    """
    names = names_of(targets)
    if names is not None:
        return any(is_named(name, module) for name in names)
    return isinstance(targets, str) and _fullmatch(targets, module)


def _fullmatch(pattern: str, module: str) -> bool:
    """Match a module against a pattern.

    The pattern comes from the directory, and `re` cannot be interrupted, so `regex` matches it. That writes
    out a counted repeat as it compiles, before any time limit applies.
    """
    import regex

    if math.prod(int(count) or 1 for count in _COUNTS.findall(pattern)) > _MOST_COPIES:
        raise Unobserved(_TOO_COSTLY)
    try:
        return bool(regex.fullmatch(pattern, module, timeout=_SECONDS_FOR_A_MATCH))
    except TimeoutError:
        raise Unobserved(_TOO_COSTLY) from None
    except (regex.error, RecursionError, OverflowError, ValueError) as error:
        raise Unobserved(f"a pattern of modules is no regular expression: {error}") from None


def layer_of(module: str) -> int | None:
    match = _LAYER.search(f".{module}.")
    return int(match[1]) if match else None


def without_layer(module: str) -> str:
    """Return what the modules in the same place of every layer have in common."""
    return _LAYER.sub(".*.", f".{module}.", count=1)[1:-1]


def layers_of(value: Any) -> list[int]:
    return [layer for layer in (value if isinstance(value, list) else [value]) if type(layer) is int]


def selected(modules: Iterable[str], settings: Mapping[str, Any]) -> list[str]:
    """List the modules that PEFT adapts, given a LoraConfig's values.

    "all-linear" must have been expanded.
    """
    targets, kept = settings.get("target_modules"), names_of(settings.get("modules_to_save")) or []
    layers = [] if isinstance(targets, str) else layers_of(settings.get("layers_to_transform"))
    return [
        module
        for module in modules
        if matches(targets, module)
        and not matches(settings.get("exclude_modules"), module)
        and not any(f".{name}." in f".{module}." for name in kept)
        and (not layers or layer_of(module) in layers or module in (names_of(targets) or ()))
    ]


def for_module(patterns: Any, module: str, default: Any) -> Any:
    """Return a module's value in `rank_pattern` or `alpha_pattern`."""
    for key, value in patterns.items() if isinstance(patterns, dict) else ():
        if is_named(key, module) if re.fullmatch(r"[\w.]+", key) else _fullmatch(rf"(.*\.)?({key})", module):
            return value
    return default
