"""Notes where a YAML, JSON or TOML document became a plain dict."""

import functools
import re
import sys
from collections.abc import Callable, Iterator
from types import FrameType, ModuleType
from typing import Any

from asrun.capture import requests
from asrun.capture.reads import ledger, trails
from asrun.capture.reads.attributes import HF_PARSERS
from asrun.capture.reads.callers import Callers
from asrun.capture.reads.held import of_dict
from asrun.capture.reads.trails import Trail
from asrun.instrument.evidence import record_failure
from asrun.instrument.patch import Watch, wrap
from asrun.instrument.registry import Hook
from asrun.recorder.user_code import OWN_PACKAGES
from asrun_schema.probe_evidence.reads import Reads

_MOST_KEYS = 5000
_REFERENCE = re.compile(r"\{.*\}|%\(\w+\)")


def is_config(document: Any) -> bool:
    """Whether a document has a key that the user typed. Most of the JSON that a run loads is data."""
    if not isinstance(document, dict) or len(document) > _MOST_KEYS:
        return False
    return any(
        not names.isdisjoint(document) for names in (requests.typed_names(), trails.offered, _earlier())
    )


@functools.cache
def _earlier() -> set[str]:
    """The keys of the process that started this one, which may have handed them over in a file."""
    return {name for kind, *row in ledger.rows() if kind in ("flags", "keys") for name in row[0].values()}


def note_references(document: Any) -> None:
    """A key that another's text refers to, as in `${data.root}`, is used through that one."""
    ledger.use(
        {
            word
            for text in _texts(document)
            for found in _REFERENCE.findall(text)
            for word in re.findall(r"\w+", found)
        },
        "named",
    )


def _texts(value: Any) -> Iterator[str]:
    seen, left = set(), [value]
    while left:
        value = left.pop()
        if isinstance(value, str):
            yield value
        elif isinstance(value, (dict, list)) and id(value) not in seen:
            seen.add(id(value))
            left += value.values() if isinstance(value, dict) else value


_seen: set[object] = set()


def _loaded(document: Any, frame: FrameType, hooked: bool = False) -> None:
    """`hooked`: the caller's own functions saw each section while it was loaded."""
    callers = Callers(frame)
    if callers.passes("omegaconf") or callers.asked_by(*OWN_PACKAGES, *HF_PARSERS):
        return
    site = callers.site if callers.is_direct and not hooked else None
    if (held := of_dict(document)) and (site, held) not in _seen:
        if len(_seen) >= _MOST_KEYS:
            raise OverflowError("too many documents to follow")
        _seen.add((site, held))
        trails.add(Trail(site, held))
        if site:
            trails.offer("keys", held.paths())
            note_references(document)


def _watching(load: Callable[..., Any]) -> Callable[..., Any]:
    """Leaner than `wrap`, since a dataset may load JSON for each of its rows."""

    @functools.wraps(load)
    def loading(*args: Any, **kwargs: Any) -> Any:
        document = load(*args, **kwargs)
        try:
            if is_config(document):
                hooked = any(kwargs.get(name) for name in ("cls", "object_hook", "object_pairs_hook"))
                _loaded(document, sys._getframe(1), hooked)
        except Exception as error:
            record_failure([Reads], error)
            ledger.go_blind()
        return document

    return loading


def _constructing(_loader: Any, node: Any) -> Watch:
    shared = set(_anchored(node))
    document = yield
    if isinstance(document, dict) and len(document) <= _MOST_KEYS:
        if not Callers(sys._getframe(1)).asked_by(*OWN_PACKAGES):
            ledger.use(shared, "named")
        _loaded(document, sys._getframe(1))


def _anchored(root: Any) -> Iterator[str]:
    """The keys whose value an alias repeats elsewhere, and all the keys under them."""
    keys: dict[int, list[Any]] = {}
    repeated, left = [], [(None, root)]
    while left:
        key, node = left.pop()
        if id(node) in keys:
            repeated.append(node)
        else:
            left += _under(node)
        keys.setdefault(id(node), []).append(key)
    done = set()
    while repeated:
        if id(node := repeated.pop()) not in done:
            done.add(id(node))
            yield from (key for key in keys[id(node)] if isinstance(key, str))
            repeated += (child for _, child in _under(node))


def _under(node: Any) -> list[tuple[Any, Any]]:
    if node.id == "mapping":
        return [(key.value, value) for key, value in node.value]
    return [(None, item) for item in node.value] if node.id == "sequence" else []


def _installer(*functions: str) -> Callable[[ModuleType], None]:
    def install(module: ModuleType) -> None:
        for name in functions:
            setattr(module, name, _watching(getattr(module, name)))

    return install


def _install_yaml(module: ModuleType) -> None:
    wrap(module.BaseConstructor, "construct_document", _constructing, Reads)


HOOKS = [
    Hook("json", _installer("loads"), [Reads]),
    *(Hook(module, _installer("load", "loads"), [Reads]) for module in ("tomllib", "tomli", "toml")),
    Hook("yaml.constructor", _install_yaml, [Reads]),
]
