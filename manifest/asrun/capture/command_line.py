"""Options that were typed on the command line, for argparse and what builds on it."""

import sys
from types import ModuleType
from typing import Any

from asrun.capture import named_files, requests
from asrun.instrument.patch import Watch, wrap
from asrun.instrument.registry import Hook


def _install(module: ModuleType) -> None:
    wrap(module.ArgumentParser, "parse_known_args", _parsing, "flags")


def _parsing(parser: Any, args: Any = None, namespace: Any = None) -> Watch:
    parsed, unknown = yield
    words = sys.argv[1:] if args is None else args if isinstance(args, (list, tuple)) else []
    known, typed = parser._option_string_actions, {}
    for word in (word.partition("=")[0] for word in words if word not in unknown):
        longer = {
            known[flag] for flag in known if word.startswith("--") and len(word) > 2 and flag.startswith(word)
        }
        action = known.get(word) or (longer.pop() if len(longer) == 1 else None)
        if action and hasattr(parsed, action.dest):
            typed[action.dest] = getattr(parsed, action.dest)
    requests.add_flags(typed)
    named_files.watch(requests.named_files())


HOOKS = [Hook("argparse", _install, "flags")]
