"""Options that were typed on the command line, for argparse and what builds on it."""

import re
import sys
from types import ModuleType
from typing import Any

from asrun.probes import asked, files
from asrun.probes.patching import Watch, wrap
from asrun_verify.settings.names import settings_of

_NAMES_A_CONFIG = re.compile(r"(cfg|conf|config)(_(file|path))?")


def install(module: ModuleType) -> None:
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
    for name, setting in settings_of(typed).items():
        flag = asked.flags[name] = asked.ask(name, typed[name], "the command line")
        flag.setting = setting
        if _NAMES_A_CONFIG.fullmatch(name) and typed[name] and asked.add_config(str(typed[name])):
            flag.waiver = "it names the config, whose keys are fields"
    files.watch(asked.named_files())
