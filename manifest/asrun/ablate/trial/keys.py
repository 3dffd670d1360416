"""Lists the user-set keys, where each can be changed, and the other values that the program knows."""

import ast
import enum
import os
import time
import typing
from collections.abc import Iterator, Sequence
from contextlib import suppress
from types import ModuleType
from typing import Any, NamedTuple

from asrun.ablate.messages import Key
from asrun.analysis.program import Program
from asrun.analysis.syntax import called
from asrun.capture import config_files, requests
from asrun.instrument.patch import Watch, wrap
from asrun.instrument.registry import Hook
from asrun.instrument.session import SESSION, Watcher
from asrun.recorder.setting_request import SettingRequest
from asrun_schema.manifest import COMMAND_LINE


class _ParserOption(NamedTuple):
    """What a parser knows of one option."""

    flags: list[str]
    choices: Any
    default: Any


class TrialOptions(Watcher):
    """Notes the options that argparse, click and typer are given."""

    def __init__(self) -> None:
        self.by_name: dict[str, _ParserOption] = {}

    def hooks(self) -> Sequence[Hook]:
        return [
            Hook("argparse", _install_argparse, []),
            Hook("click.core", _install_click, []),
            Hook("typer._click.core", _install_click, []),
        ]


def _install_argparse(module: ModuleType) -> None:
    wrap(module._ActionsContainer, "_add_action", _adding_action)


def _adding_action(_parser: Any, action: Any) -> None:
    found = _ParserOption(list(action.option_strings), action.choices, action.default)
    SESSION.watcher(TrialOptions).by_name[action.dest] = found


def _install_click(module: ModuleType) -> None:
    wrap(module.Option, "__init__", _making_option)


def _making_option(option: Any, *_: Any, **__: Any) -> Watch:
    yield
    flags = [*option.opts, *option.secondary_opts]
    found = _ParserOption(flags, getattr(option.type, "choices", None), option.default)
    SESSION.watcher(TrialOptions).by_name[option.name] = found


def _plain(value: Any) -> Any:
    """Return a value as plain data, or None if it cannot be given on a command line or in a config."""
    if isinstance(value, enum.Enum):
        return value.value if isinstance(value.value, str) else value.name
    if isinstance(value, (list, tuple)):
        return [*map(_plain, value)]
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value if type(value) in (bool, int, float, str) else None


def user_set_keys(with_choices: bool) -> list[Key]:
    """List the keys that the user set. `with_choices` also searches the code for their other values."""
    program = Program(time.time()) if with_choices else None
    found = []
    for each in requests.typed().values():
        with suppress(Exception):
            if each.origin == "captured":
                found.append(_key(each, program))
    return found


def _key(request: SettingRequest, program: Program | None) -> Key:
    key, leaf = Key(request.field(), _plain(request.value)), request.name.rpartition(".")[2]
    if request.source.where != COMMAND_LINE:
        key.file, key.override = config_files.home_of(request.name)
    options = SESSION.watcher(TrialOptions).by_name
    key.flags, choices, default = options.get(request.name) or options.get(leaf) or ([], None, None)
    key.default = _plain(default)
    value_text = key.value[0] if isinstance(key.value, list) and key.value else key.value
    if choices is not None:
        key.choices = [each for each in map(_plain, list(choices)[:20]) if each is not None]
    elif program and isinstance(value_text, str):
        key.choices = list(
            dict.fromkeys([*_of_types(leaf, value_text), *_in_source(program, leaf, value_text)])
        )
    return key


def _of_types(leaf: str, value_text: str) -> Iterator[str]:
    """Yield the choices of any loaded class's member of this name whose type is a `Literal` or an `Enum`."""
    for kind in _classes(object, set()):
        hints = vars(kind).get("__annotations__")
        if isinstance(hints, dict) and leaf in hints:
            hint = hints[leaf]
            for part in (hint, *typing.get_args(hint)):
                members = part if isinstance(part, enum.EnumMeta) else typing.get_args(part)
                choices = [each for each in map(_plain, members) if isinstance(each, str)]
                yield from choices if value_text in choices else ()


def _classes(base: type, seen: set[int]) -> Iterator[type]:
    subclasses: list[type] = type.__subclasses__(base)
    for kind in subclasses:
        if id(kind) not in seen:
            seen.add(id(kind))
            yield kind
            yield from _classes(kind, seen)


def _texts(nodes: Any) -> list[str]:
    flat = (each for node in nodes for each in getattr(node, "elts", [getattr(node, "value", node), node]))
    return [each.value for each in flat if isinstance(each, ast.Constant) and isinstance(each.value, str)]


def _names(node: ast.AST, leaf: str) -> bool:
    """Tell whether the expression is the key, or the result of one of its methods, such as `lower`."""
    if isinstance(node, ast.Call):
        return leaf in _texts(node.args[:1]) or _names(getattr(node.func, "value", node.func), leaf)
    index = getattr(node, "slice", None)
    return leaf in (getattr(node, "attr", None), getattr(node, "id", None), getattr(index, "value", None))


def _in_source(program: Program, leaf: str, value_text: str) -> Iterator[str]:
    """Yield the texts that the code lists beside the value, or compares it with."""
    nodes = list(dict.fromkeys([*program.near(leaf), *program.near(value_text)]))
    compared: dict[str, list[str]] = {}
    for node in nodes:
        match node:
            case ast.Dict(keys=items) | ast.Tuple(elts=items) | ast.List(elts=items) | ast.Set(elts=items):
                texts = [str(item.value) for item in items if isinstance(item, ast.Constant)]
                yield from _texts(items) if value_text in texts and len(texts) == len(items) else ()
            case ast.Compare(left=left, comparators=others):
                own = compared.setdefault(leaf if _names(left, leaf) else ast.unparse(left), [])
                own += _texts(others)
            case ast.Match(subject=context, cases=cases):
                own = compared.setdefault(leaf if _names(context, leaf) else ast.unparse(context), [])
                own += _texts(
                    n for case in cases for n in ast.walk(case.pattern) if isinstance(n, ast.Constant)
                )
            case ast.Call(func=ast.Attribute(value=owner), args=[first, *_]) if _names(owner, leaf):
                yield from _texts([first]) if called(node) in ("startswith", "endswith") else ()
    yield from (
        text for name, texts in compared.items() if name == leaf or value_text in texts for text in texts
    )
