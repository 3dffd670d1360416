"""Watches OmegaConf's configs, and so Hydra's. Every lookup of a key ends in `_get_node`."""

import functools
import sys
from collections.abc import Callable
from types import CodeType, FrameType, ModuleType
from typing import Any, Literal

from asrun.analysis.frames import Instruction
from asrun.analysis.unread_keys.key_tree import KeyTree, Trail, keys_of_dict
from asrun.capture.reads.callers import Callers, spells
from asrun.capture.reads.loaders import note_references
from asrun.capture.reads.watcher import ConfigReads, config_reads, steps_done
from asrun.instrument.patch import Watch, package_of, wrap
from asrun.instrument.registry import Hook
from asrun.recorder.user_code import OWN_PACKAGES
from asrun_schema.probe_evidence.reads import Reads

_ARRANGING = frozenset(
    """merge merge_with unsafe_merge merge_with_dotlist merge_with_cli from_cli from_dotlist load create
    update resolve missing_keys copy __copy__ __deepcopy__
    __setattr__ __setitem__ __init__ __eq__ __ne__""".split()  # noqa: SIM905
)
"""Calls that leave every value in a config, where its reads are still seen."""
_CONVERTING = ("to_container", "to_yaml", "save", "items", "values")


def _as_dict(config: Any) -> Any:
    """Return a config as plain data, without resolving anything or calling a watched method."""
    content = vars(config).get("_content", vars(config).get("_val"))
    if isinstance(content, dict):
        return {key: _as_dict(node) for key, node in content.items()}
    return list(map(_as_dict, content)) if isinstance(content, list) else content


def _watch(
    config: Any, start: Instruction | CodeType | None, *kinds: Literal["flags", "keys"]
) -> KeyTree | None:
    """Begin to watch a config that has just been made, and return its keys."""
    reads, document, kind = config_reads(), _as_dict(config), sys.modules["omegaconf.dictconfig"].DictConfig
    own = {k: v for k, v in document.items() if k != "hydra"} if isinstance(document, dict) else None
    if keys := keys_of_dict(own):
        (reads.classes.get(kind) or reads.watch(kind, _methods(kind))).add(Trail(start, keys))
        note_references(document)
        for each in kinds:
            reads.trails.offer(each, keys.paths())
        return keys
    return None


def _methods(kind: Any) -> dict[str, Callable[..., Any]]:
    """Return the methods that take the place of `DictConfig`'s own."""
    get_node, items_ex, getstate = kind._get_node, kind.items_ex, kind.__getstate__

    @functools.wraps(get_node)
    def getting(self: Any, key: Any, *args: Any, **kwargs: Any) -> Any:
        if type(key) is str:
            reads = config_reads()
            if key in reads.last_read:
                reads.last_read[key] = steps_done()
            try:
                _touched(reads, self, key, sys._getframe(1))
            except Exception as error:
                reads.ledger.go_blind(error)
        return get_node(self, key, *args, **kwargs)

    @functools.wraps(items_ex)
    def listing(self: Any, *args: Any, **kwargs: Any) -> Any:
        reads = config_reads()
        with reads.ledger.or_blind():
            _touched(reads, self, None, sys._getframe(1))
        return items_ex(self, *args, **kwargs)

    @functools.wraps(getstate)
    def pickling(self: Any) -> Any:
        reads = config_reads()
        with reads.ledger.or_blind():
            reads.classes[kind].pickled(Callers(sys._getframe(1)))
        return getstate(self)

    return {"_get_node": getting, "items_ex": listing, "__getstate__": pickling}


def _touched(reads: ConfigReads, config: Any, key: str | None, frame: FrameType) -> None:
    """Note a read of one key, or a view of the whole section, as when there is no key."""
    content = vars(config)["_content"]
    if not isinstance(content, dict) or (key in reads.last_read and key in content):
        return
    callers = Callers(frame)
    inside = [each.f_code.co_name for each in callers.libraries if package_of(each) == "omegaconf"]
    interpolates = "_resolve_interpolation_from_parse_tree" in inside
    entry = inside[-1] if inside and not interpolates else ""
    composing = callers.called_by("hydra") and not callers.called_by("hydra._internal.instantiate")
    if callers.is_no_use or composing or entry in _ARRANGING:
        return
    is_computed = (
        callers.is_direct and entry == "__getitem__" and not spells(callers.user or frame, key or "")
    )
    if key is None or entry in _CONVERTING or is_computed:
        _viewed(reads, config, callers.instruction)
    else:
        if key not in reads.last_read:
            reads.note_read(key, callers.initiator or frame)
        if key not in content:
            reads.trails.lacked(content, [key])


def _viewed(reads: ConfigReads, config: Any, instruction: Instruction | None) -> None:
    """Open a trail for a converted section, unless that of an outer section, which comes first, covers it."""
    covered = reads.viewed.setdefault(instruction, set())
    if not covered.issuperset(vars(config)["_content"]) and (keys := keys_of_dict(_as_dict(config))):
        covered.update(keys.names)
        reads.trails.add(Trail(instruction, keys, "view"))


def _making(kind: Literal["flags", "keys"], *_: Any, **__: Any) -> Watch:
    config = yield
    callers = Callers(sys._getframe(1))
    if not callers.called_by("hydra", *OWN_PACKAGES):
        _watch(config, callers.instruction if callers.is_direct else None, kind)


def _running_job(task_function: Any = None, config: Any = None, *_: Any, **__: Any) -> None:
    """Watch a job's config from the job's start, since Hydra reads every key while it composes."""
    keys = _watch(config, getattr(task_function, "__code__", None), "flags", "keys")
    overrides = _as_dict(config)["hydra"]["overrides"]["task"]
    for added in (each.lstrip("+").partition("=")[0] for each in overrides if each.startswith("+")):
        *sections, key = added.split(".")
        section = functools.reduce(lambda outer, name: outer and outer.children.get(name), sections, keys)
        if section:
            others = (name for name in section.children if isinstance(name, str) and name != key)
            config_reads().trails.lacked([key], others)


def _install(module: ModuleType) -> None:
    wrap(module.OmegaConf, "load", functools.partial(_making, "keys"), Reads)
    wrap(module.OmegaConf, "from_dotlist", functools.partial(_making, "flags"), Reads)


def _install_jobs(module: ModuleType) -> None:
    """Wrap `run_job` unless it is wrapped. A module imported before the recording began has the original."""
    if not hasattr(module.run_job, "__wrapped__"):
        wrap(module, "run_job", _running_job, Reads)


HOOKS = [
    Hook("omegaconf.omegaconf", _install, [Reads]),
    Hook("hydra.core.utils", _install_jobs, [Reads]),
    Hook("hydra._internal.hydra", _install_jobs, [Reads]),
]
