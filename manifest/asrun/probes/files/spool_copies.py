"""Keeps the spool out of the copies that a script makes of its working directory, as of its code."""

import functools
import inspect
import os
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from asrun.instrument.registry import Hook
from asrun.instrument.session import Watcher
from asrun.recorder.spool import is_a_spool
from asrun_schema.probe_evidence.base import FILES


class SpoolCopies(Watcher):
    """Makes `shutil.copytree` pass over the spool."""

    def hooks(self) -> Sequence[Hook]:
        return [Hook("shutil", _install, [FILES])]


def _install(shutil: ModuleType) -> None:
    original = shutil.copytree
    place = list(inspect.signature(original).parameters).index("ignore")

    @functools.wraps(original)
    def copytree(*args: Any, **options: Any) -> Any:
        if len(args) > place:
            return original(
                *args[:place], _also_ignoring_the_spool(args[place]), *args[place + 1 :], **options
            )
        return original(*args, **options | {"ignore": _also_ignoring_the_spool(options.get("ignore"))})

    vars(shutil)["copytree"] = copytree


def _also_ignoring_the_spool(
    ignore: Callable[[Any, list[str]], Any] | None,
) -> Callable[[Any, list[str]], Any]:
    if ignore and hasattr(ignore, "ignores_the_spool"):  # `copytree` calls itself for each inner folder.
        return ignore

    def ignoring(folder: Any, names: list[str]) -> set[str]:
        own = [name for name in names if not is_a_spool(os.fsdecode(name))]
        return {*(ignore(folder, own) if ignore else ()), *(set(names) - set(own))}

    vars(ignoring)["ignores_the_spool"] = True
    return ignoring
