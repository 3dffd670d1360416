"""Watches what argparse, click, absl and Fire make of the arguments that they are given."""

import sys
from types import ModuleType
from typing import Any

from asrun.capture import authors
from asrun.capture.command_line import words
from asrun.capture.command_line.line import CommandLine
from asrun.capture.config_files import RunConfigs
from asrun.instrument.patch import Watch, wrap
from asrun.instrument.registry import Hook
from asrun.instrument.session import SESSION, Watcher
from asrun_schema.probe_evidence.base import FLAGS

_PLAIN = (bool, int, float, str, list, tuple)


class ArgumentParsers(Watcher):
    """Tells the command line which arguments each parser took, and the names and values that it gave them."""

    def __init__(self) -> None:
        self._under_way: list[dict[Any, list[str]]] = []
        """For each nested parse of argparse, this has the arguments that each action took."""

    def hooks(self) -> list[Hook]:
        return [
            Hook("argparse", self._install_argparse, [FLAGS]),
            Hook("click.core", _install_click, [FLAGS]),
            Hook("typer._click.core", _install_click, [FLAGS]),
            Hook("absl.flags._flagvalues", _install_absl, [FLAGS]),
            Hook("fire.core", _install_fire, [FLAGS]),
        ]

    def _install_argparse(self, module: ModuleType) -> None:
        wrap(module.ArgumentParser, "parse_known_args", self._parsing, FLAGS)
        wrap(module.ArgumentParser, "_get_values", self._taking, FLAGS)

    def _taking(self, _parser: Any, action: Any, strings: list[str]) -> None:
        if self._under_way and (strings or action.option_strings):
            self._under_way[-1].setdefault(action, []).extend(strings)

    def _parsing(self, parser: Any, args: Any = None, namespace: Any = None) -> Watch:
        given = _strings_of(sys.argv[1:] if args is None else args)
        self._under_way.append({})
        try:
            parsed, left = yield
        finally:
            actions = self._under_way.pop()
        if authors.parses_for_itself(given):
            return
        values: dict[str, Any] = {}
        left = list(left)
        for action, strings in actions.items():
            if action.nargs == "A...":  # A subparser, which has reported its own.
                SESSION.watcher(CommandLine).parsed(strings[:1], [], {})
                left = [*strings[1:], *left]
            elif action.dest == "==SUPPRESS==":
                continue
            elif hasattr(parsed, action.dest):
                value, positional = getattr(parsed, action.dest), not action.option_strings
                values |= _named(_name_of(action), value, strings, positional, left)
            else:
                left = [*action.option_strings[-1:], *strings, *left]
        SESSION.watcher(CommandLine).parsed(given, left, values)
        for action in parser._actions:
            if action not in actions and action.default is not None:
                SESSION.watcher(RunConfigs).notice_default(action.dest, getattr(parsed, action.dest, None))


def _name_of(action: Any) -> str:
    """Name an action's value by its `dest`, or by its flag where simple_parsing made `config.lr` of it."""
    spellings = [flag.lstrip("-").replace("-", "_") for flag in action.option_strings]
    dest = str(action.dest)
    return dest if dest in spellings else next((s for s in spellings if dest.endswith(f".{s}")), dest)


def _strings_of(args: Any) -> list[str]:
    """Copy a list or a tuple of arguments. An iterator gives none, since it is the parser's to use up."""
    return [str(each) for each in args] if isinstance(args, (list, tuple)) else []


def _named(name: str, value: Any, strings: list[str], positional: bool, left: list[str]) -> dict[str, Any]:
    """Return a parsed value by its name, or the overrides that it collects by theirs.

    Collected arguments that are not plain overrides are put back into `left`.
    """
    collects = words.holds_overrides(name)
    if not strings or not isinstance(value, (list, tuple, dict)) or not (collects or positional):
        return {name: value}
    if (collects or words.are_assignments(strings)) and (pairs := words.overrides(strings)):
        return {each.name or name: each.value for each in pairs}
    if positional and (collects or any(each.name for each in words.read(strings))):
        left[:0] = strings
        return {}
    return {name: value}


def _install_click(module: ModuleType) -> None:
    wrap(module.Command, "parse_args", _click_parsing, FLAGS)


def _click_parsing(command: Any, context: Any, args: list[str]) -> Watch:
    given = _strings_of(args)
    rest = yield
    if authors.parses_for_itself(given):
        return
    values: dict[str, Any] = {}
    left = rest[1:] if hasattr(command, "resolve_command") else list(rest)
    for parameter in command.params:
        source = getattr(context.get_parameter_source(parameter.name), "name", None)
        if source in ("COMMANDLINE", "ENVIRONMENT") and parameter.name in context.params:
            value, positional = context.params[parameter.name], parameter.param_type_name == "argument"
            if not (positional and value == ()):
                values |= _named(parameter.name, value, _strings_of(value), positional, left)
    SESSION.watcher(CommandLine).parsed(given, left, values)


def _install_absl(module: ModuleType) -> None:
    wrap(module.FlagValues, "__call__", _absl_parsing, FLAGS)


def _absl_parsing(flags: Any, argv: Any, *_: Any, **__: Any) -> Watch:
    given = _strings_of(argv)[1:]
    left = yield
    if not authors.parses_for_itself(given):
        present = [flags[name] for name in flags if flags[name].present]
        plain = {flag.name: flag.value for flag in present if isinstance(flag.value, _PLAIN)}
        # A flag that loads its value, as a config file's does, is read from its arguments.
        loaded = {flag.name for flag in present} - plain.keys()
        plain |= {each.name: each.value for each in words.read(given) if each.name in loaded}
        SESSION.watcher(CommandLine).parsed(given, left[1:], plain)


def _install_fire(module: ModuleType) -> None:
    wrap(module, "_CallAndUpdateTrace", _fire_calling, FLAGS)


def _fire_calling(component: Any, args: list[str], *_: Any, **__: Any) -> None:
    """Name the arguments as Fire does: bare ones fill a function's parameters, but not a class's."""
    fire = sys.modules["fire"]
    signature = fire.inspectutils.GetFullArgSpec(component)
    named, unknown, bare = fire.core._ParseKeywordArgs(list(args), signature)
    unfilled = [] if isinstance(component, type) else [name for name in signature.args if name not in named]
    texts = named | dict(zip(unfilled, bare, strict=False))
    left = [*bare[len(unfilled) :], *unknown]
    values = {name: words.literal(text) for name, text in texts.items()}
    SESSION.watcher(CommandLine).parsed(_strings_of(args), left, values)
