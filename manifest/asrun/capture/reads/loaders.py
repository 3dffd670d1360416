"""Notes where a YAML, JSON or TOML document became a plain dict."""

import functools
import re
import sys
from collections.abc import Callable, Iterator
from types import FrameType, ModuleType
from typing import Any

from asrun.analysis.unread_keys.key_tree import Trail, keys_of_dict
from asrun.capture import requests
from asrun.capture.reads.attributes import HF_PARSERS
from asrun.capture.reads.callers import Callers
from asrun.capture.reads.watcher import config_reads
from asrun.instrument.patch import Watch, wrap
from asrun.instrument.registry import Hook
from asrun.recorder.user_code import OWN_PACKAGES
from asrun_schema.probe_evidence.reads import Reads

_MOST_KEYS = 5000
_REFERENCE = re.compile(r"\{.*\}|%\(\w+\)")


def is_config(document: Any) -> bool:
    """Tell whether a document has a user-set key. Most of the JSON that a run loads is data."""
    if not isinstance(document, dict) or not 0 < len(document) <= _MOST_KEYS:
        return False
    reads = config_reads()
    return not (
        reads.inherited_keys().isdisjoint(document)
        and reads.trails.offered.isdisjoint(document)
        and requests.typed_names().isdisjoint(document)
    )


def note_references(document: Any) -> None:
    """Count a key as named if the value of another refers to it, as in `${data.root}`."""
    references = (found for text in _texts(document) for found in _REFERENCE.findall(text))
    config_reads().ledger.use({name for each in references for name in re.findall(r"\w+", each)}, "named")


def _texts(value: Any) -> Iterator[str]:
    seen, left = set(), [value]
    while left:
        value = left.pop()
        if isinstance(value, str):
            yield value
        elif isinstance(value, (dict, list)) and id(value) not in seen:
            seen.add(id(value))
            left += value.values() if isinstance(value, dict) else value


def _loaded(document: Any, frame: FrameType, hooked: bool = False) -> None:
    """Open a trail for a document. `hooked` says that the caller's functions saw it while it was loaded."""
    reads, callers = config_reads(), Callers(frame)
    if callers.passes("omegaconf") or callers.called_by(*OWN_PACKAGES, *HF_PARSERS):
        return
    start = callers.instruction if callers.is_direct and not hooked else None
    if (keys := keys_of_dict(document)) and (trail := Trail(start, keys)) not in reads.documents:
        if len(reads.documents) >= _MOST_KEYS:
            raise OverflowError("too many documents to follow")
        reads.documents.add(trail)
        reads.trails.add(trail)
        if start:
            reads.trails.offer("keys", keys.paths())
            note_references(document)


def _watching(load: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a loading function more cheaply than `wrap` does, since a dataset may load JSON for each row.

    `datasets` fingerprints a mapped function by the global names of all that it calls, but does not look
    into a `partial`. The wrapper names no global, so that a run finds the cache of an unrecorded one.
    """
    note = functools.partial(_note_document)

    @functools.wraps(load)
    def loading(*args: Any, **kwargs: Any) -> Any:
        document = load(*args, **kwargs)
        note(document, kwargs)
        return document

    return loading


def _note_document(document: Any, options: dict[str, Any]) -> None:
    try:
        if is_config(document):
            hooked = any(options.get(name) for name in ("cls", "object_hook", "object_pairs_hook"))
            _loaded(document, sys._getframe(2), hooked)
    except Exception as error:
        config_reads().ledger.go_blind(error)


def _constructing(_loader: Any, node: Any) -> Watch:
    shared = set(_anchored(node))
    document = yield
    if isinstance(document, dict) and len(document) <= _MOST_KEYS:
        if not Callers(sys._getframe(1)).called_by(*OWN_PACKAGES):
            config_reads().ledger.use(shared, "named")
        _loaded(document, sys._getframe(1))


def _anchored(root: Any) -> Iterator[str]:
    """Yield the keys whose value a YAML alias repeats elsewhere, and all the keys under them."""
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
    """List the children of a YAML node, each with its key if it has one."""
    if node.id == "mapping":
        return [(key.value, value) for key, value in node.value]
    return [(None, item) for item in node.value] if node.id == "sequence" else []


def _installer(*functions: str) -> Callable[[ModuleType], None]:
    def install(module: ModuleType) -> None:
        for name in functions:
            loading = _watching(getattr(module, name))
            loading.__module__ = module.__name__  # pickle looks for it there, and not in `tomllib._parser`.
            setattr(module, name, loading)

    return install


def _install_yaml(module: ModuleType) -> None:
    wrap(module.BaseConstructor, "construct_document", _constructing, Reads)


HOOKS = [
    Hook("json", _installer("loads"), [Reads]),
    *(Hook(module, _installer("load", "loads"), [Reads]) for module in ("tomllib", "tomli", "toml")),
    Hook("yaml.constructor", _install_yaml, [Reads]),
]
