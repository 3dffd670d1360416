"""Begins to watch what argparse, HfArgumentParser and tyro return."""

import sys
from types import FrameType, ModuleType
from typing import Any, Literal

from asrun.analysis.unread_keys.key_tree import KeyTree, Trail
from asrun.capture.reads import attributes
from asrun.capture.reads.callers import Callers
from asrun.capture.reads.ledger import ParserOptions
from asrun.capture.reads.watcher import config_reads
from asrun.instrument.patch import Watch, wrap
from asrun.instrument.registry import Hook
from asrun.recorder.user_code import OWN_PACKAGES
from asrun_schema.probe_evidence.reads import Reads

_STORING = frozenset(
    """_StoreAction _StoreTrueAction _StoreFalseAction _StoreConstAction _AppendAction _AppendConstAction
    _CountAction _ExtendAction BooleanOptionalAction""".split()  # noqa: SIM905
)


def _key(flag: str) -> str:
    return flag.lstrip("-").partition("=")[0].replace("-", "_")


def _parsing(parser: Any, args: Any = None, namespace: Any = None) -> Watch:
    parsed, leftovers = yield
    reads, callers = config_reads(), Callers(sys._getframe(1))
    if callers.called_by(*OWN_PACKAGES, *attributes.HF_PARSERS):
        return
    spellings = {
        _key(flag): action.dest
        for action in parser._actions
        for flag in (action.dest, *action.option_strings)
    }
    if not callers.is_direct or namespace is not None or type(parsed).__module__ != "argparse":
        reads.ledger.use({*spellings, *spellings.values()}, "escaped")
        return
    reads.ledger.use({action.dest for action in parser._actions if _acts_itself(action, parsed)}, "escaped")
    reads.ledger.add(ParserOptions(sorted(spellings)))
    reads.trails.offer("flags", spellings.items())
    keys = attributes.keys_of(parsed) or KeyTree.of({})
    is_pair = not callers.is_in("parse_args", "parse_intermixed_args")
    attributes.watch(parsed, Trail(callers.instruction, KeyTree.of({0: keys}) if is_pair else keys))
    if is_pair and (unknown := {_key(each) for each in leftovers if each.startswith("--")}):
        reads.trails.add(Trail(callers.instruction, KeyTree.of({1: KeyTree(frozenset(unknown))}), "leftover"))
        reads.trails.lacked(unknown, spellings, "parser")


def _acts_itself(action: Any, parsed: Any) -> bool:
    """Tell whether a flag may do its work while it is parsed, as a subcommand or a file to open does."""
    if type(action).__module__ != "argparse" or type(action).__name__ not in _STORING:
        return True
    converts = action.type is None or getattr(action.type, "__module__", "").startswith(
        ("builtins", "pathlib")
    )
    return not converts and not isinstance((attributes.members(parsed) or {}).get(action.dest), (bool, list))


def _watch_all(results: Any, kind: Literal["flags", "keys"], frame: FrameType) -> KeyTree:
    """Watch the config object that a parser returned, or each in a tuple of them, and return their keys."""
    parts = results if isinstance(results, tuple) else [results]
    keys = KeyTree.of({index: attributes.keys_of(part) for index, part in enumerate(parts)})
    whole = keys if isinstance(results, tuple) else keys.children[0] or keys
    for part in parts:
        attributes.watch(part, Trail(Callers(frame).instruction, whole))
    config_reads().trails.offer(kind, keys.paths())
    return keys


def _parsing_dataclasses(*_: Any, **__: Any) -> Watch:
    _watch_all((yield), "flags", sys._getframe(1))


def _parsing_dict(_parser: Any, args: Any, *_: Any, **__: Any) -> Watch:
    given = set(args)
    keys = _watch_all((yield), "keys", sys._getframe(1))
    config_reads().trails.lacked(given - keys.names, keys.names - given, "schema")


def _running_tyro(f: Any = None, *_: Any, **__: Any) -> Watch:
    """Watch the config that tyro returns for a class. For a function, the program has ended by then."""
    result = yield
    if isinstance(f, type) and attributes.members(result) is not None:
        _watch_all(result, "flags", sys._getframe(1))


def _install_hf(module: ModuleType) -> None:
    wrap(module.HfArgumentParser, "parse_args_into_dataclasses", _parsing_dataclasses, Reads)
    wrap(module.HfArgumentParser, "parse_dict", _parsing_dict, Reads)


HOOKS = [
    Hook(
        "argparse", lambda module: wrap(module.ArgumentParser, "parse_known_args", _parsing, Reads), [Reads]
    ),
    *(Hook(module, _install_hf, [Reads]) for module in attributes.HF_PARSERS),
    Hook("tyro", lambda module: wrap(module, "cli", _running_tyro, Reads), [Reads]),
]
