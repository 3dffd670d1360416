"""Watches OmegaConf's configs, and so Hydra's. Every lookup of a key ends in `_get_node`."""

import functools
import sys
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any, Literal

from asrun.capture.reads import classes, ledger, trails
from asrun.capture.reads.callers import Callers, Site, spells, words
from asrun.capture.reads.classes import Watched, last_read, steps_done
from asrun.capture.reads.held import Held, of_dict
from asrun.capture.reads.loaders import note_references
from asrun.capture.reads.trails import Trail
from asrun.instrument.patch import Watch, package_of, wrap
from asrun.instrument.registry import Hook
from asrun.recorder.user_code import OWN_PACKAGES
from asrun_schema.probe_evidence.reads import Reads

_ARRANGING = words(
    "merge merge_with unsafe_merge merge_with_dotlist merge_with_cli from_cli from_dotlist load create "
    "update resolve __setattr__ __setitem__ __init__ __deepcopy__ __copy__ copy __eq__ __ne__ missing_keys"
)
"""Calls that leave every value in a config, where its reads are still seen."""
_CONVERTING = ("to_container", "to_yaml", "save", "items", "values")


def _as_dict(config: Any) -> Any:
    """Resolves nothing, and passes no watched method."""
    content = vars(config).get("_content", vars(config).get("_val"))
    if isinstance(content, dict):
        return {key: _as_dict(node) for key, node in content.items()}
    return list(map(_as_dict, content)) if isinstance(content, list) else content


def _watch(config: Any, start: Any, *kinds: Literal["flags", "keys"]) -> Held | None:
    document, kind = _as_dict(config), sys.modules["omegaconf.dictconfig"].DictConfig
    if isinstance(document, dict) and (held := of_dict({k: v for k, v in document.items() if k != "hydra"})):
        (classes.watched.get(kind) or Watched(kind, _methods(kind))).add(Trail(start, held))
        note_references(document)
        for each in kinds:
            trails.offer(each, held.paths())
        return held
    return None


def _methods(kind: Any) -> dict[str, Callable[..., Any]]:
    get_node, items_ex, getstate = kind._get_node, kind.items_ex, kind.__getstate__

    @functools.wraps(get_node)
    def getting(self: Any, key: Any, *args: Any, **kwargs: Any) -> Any:
        if type(key) is str:
            if key in last_read:
                last_read[key] = steps_done()
            with ledger.or_blind():
                _touched(self, key, sys._getframe(1))
        return get_node(self, key, *args, **kwargs)

    @functools.wraps(items_ex)
    def listing(self: Any, *args: Any, **kwargs: Any) -> Any:
        with ledger.or_blind():
            _touched(self, None, sys._getframe(1))
        return items_ex(self, *args, **kwargs)

    @functools.wraps(getstate)
    def pickling(self: Any) -> Any:
        with ledger.or_blind():
            classes.watched[kind].pickled(Callers(sys._getframe(1)))
        return getstate(self)

    return {"_get_node": getting, "items_ex": listing, "__getstate__": pickling}


def _touched(config: Any, key: str | None, frame: FrameType) -> None:
    content = vars(config)["_content"]
    if not isinstance(content, dict) or (key in last_read and key in content):
        return
    callers = Callers(frame)
    inside = [each.f_code.co_name for each in callers.libraries if package_of(each) == "omegaconf"]
    interpolates = "_resolve_interpolation_from_parse_tree" in inside
    entry = inside[-1] if inside and not interpolates else ""
    composing = callers.asked_by("hydra") and not callers.asked_by("hydra._internal.instantiate")
    if callers.is_no_use or composing or entry in _ARRANGING:
        return
    is_computed = (
        callers.is_direct and entry == "__getitem__" and not spells(callers.user or frame, key or "")
    )
    if key is None or entry in _CONVERTING or is_computed:
        _viewed(config, callers.site)
    else:
        if key not in last_read:
            classes.note_read(key, callers.asker or frame)
        if key not in content:
            trails.lacked(content, [key])


_views: dict[Site | None, set[str]] = {}


def _viewed(config: Any, site: Site | None) -> None:
    """A conversion begins with the outermost section, whose trail covers those inside it."""
    covered = _views.setdefault(site, set())
    if not covered.issuperset(vars(config)["_content"]) and (held := of_dict(_as_dict(config))):
        covered.update(held.names)
        trails.add(Trail(site, held, "view"))


def _making(kind: Literal["flags", "keys"], *_: Any, **__: Any) -> Watch:
    config = yield
    callers = Callers(sys._getframe(1))
    if not callers.asked_by("hydra", *OWN_PACKAGES):
        _watch(config, callers.site if callers.is_direct else None, kind)


def _running_job(task_function: Any = None, config: Any = None, *_: Any, **__: Any) -> None:
    """Hydra reads every key while it composes, so the watching begins with the job."""
    held = _watch(config, getattr(task_function, "__code__", None), "flags", "keys")
    document = _as_dict(config)
    typed = document["hydra"]["overrides"]["task"]
    for added in (word.lstrip("+").partition("=")[0] for word in typed if word.startswith("+")):
        *sections, key = added.split(".")
        section = functools.reduce(lambda outer, name: outer and outer.children.get(name), sections, held)
        if section:
            trails.lacked([key], (name for name in section.children if isinstance(name, str) and name != key))


def _install(module: ModuleType) -> None:
    wrap(module.OmegaConf, "load", functools.partial(_making, "keys"), Reads)
    wrap(module.OmegaConf, "from_dotlist", functools.partial(_making, "flags"), Reads)


def _install_jobs(module: ModuleType) -> None:
    """Hydra's own modules hold the function too, if they were imported before the recording began."""
    if not hasattr(module.run_job, "__wrapped__"):
        wrap(module, "run_job", _running_job, Reads)


HOOKS = [
    Hook("omegaconf.omegaconf", _install, [Reads]),
    Hook("hydra.core.utils", _install_jobs, [Reads]),
    Hook("hydra._internal.hydra", _install_jobs, [Reads]),
]
