"""Begins to watch what argparse, HfArgumentParser and tyro return."""

import sys
from types import ModuleType
from typing import Any

from asrun.capture.reads import attributes, ledger, trails
from asrun.capture.reads.callers import Callers, words
from asrun.capture.reads.held import Held
from asrun.capture.reads.trails import Trail
from asrun.instrument.patch import Watch, wrap
from asrun.instrument.registry import Hook
from asrun.recorder.user_code import OWN_PACKAGES
from asrun_schema.probe_evidence.reads import Reads

_STORING = words(
    "_StoreAction _StoreTrueAction _StoreFalseAction _StoreConstAction _AppendAction _AppendConstAction "
    "_CountAction _ExtendAction BooleanOptionalAction"
)


def _key(flag: str) -> str:
    return flag.lstrip("-").partition("=")[0].replace("-", "_")


def _parsing(parser: Any, args: Any = None, namespace: Any = None) -> Watch:
    parsed, leftovers = yield
    callers = Callers(sys._getframe(1))
    if callers.asked_by(*OWN_PACKAGES, *attributes.HF_PARSERS):
        return
    spellings = {
        _key(flag): action.dest
        for action in parser._actions
        for flag in (action.dest, *action.option_strings)
    }
    if not callers.is_direct or namespace is not None or type(parsed).__module__ != "argparse":
        ledger.use({*spellings, *spellings.values()}, "escaped")
        return
    ledger.use({action.dest for action in parser._actions if _acts_itself(action, parsed)}, "escaped")
    ledger.add("options", sorted(spellings))
    trails.offer("flags", spellings.items())
    held = attributes.held_by(parsed) or Held.of({})
    is_pair = not callers.is_in("parse_args", "parse_intermixed_args")
    attributes.watch(parsed, Trail(callers.site, Held.of({0: held}) if is_pair else held))
    if is_pair and (unknown := {_key(word) for word in leftovers if word.startswith("--")}):
        trails.add(Trail(callers.site, Held.of({1: Held(frozenset(unknown))}), "leftover"))
        trails.lacked(unknown, spellings, "parser")


def _acts_itself(action: Any, parsed: Any) -> bool:
    """A flag can do its work while it is parsed: pick a subcommand, load a file, or open one."""
    if type(action).__module__ != "argparse" or type(action).__name__ not in _STORING:
        return True
    converts = action.type is None or getattr(action.type, "__module__", "").startswith(
        ("builtins", "pathlib")
    )
    return not converts and not isinstance((attributes.members(parsed) or {}).get(action.dest), (bool, list))


def _watch_all(results: Any, kind: Any, frame: Any) -> Held:
    parts = results if isinstance(results, tuple) else [results]
    held = Held.of({index: attributes.held_by(part) for index, part in enumerate(parts)})
    whole = held if isinstance(results, tuple) else held.children[0] or held
    for part in parts:
        attributes.watch(part, Trail(Callers(frame).site, whole))
    trails.offer(kind, held.paths())
    return held


def _parsing_dataclasses(*_: Any, **__: Any) -> Watch:
    _watch_all((yield), "flags", sys._getframe(1))


def _parsing_dict(_parser: Any, args: Any, *_: Any, **__: Any) -> Watch:
    given = set(args)
    held = _watch_all((yield), "keys", sys._getframe(1))
    trails.lacked(given - held.names, held.names - given, "schema")


def _running_tyro(f: Any = None, *_: Any, **__: Any) -> Watch:
    """Given a function, tyro calls it, and the program has ended by the time it returns."""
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
