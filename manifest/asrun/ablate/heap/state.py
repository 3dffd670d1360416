"""Walks every value that the stopped program can reach, and gives each a path and a digest."""

import gc
import hashlib
import logging
import marshal
import os
import pickle
import random
import re
import sys
import threading
import weakref
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from types import CodeType, FrameType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from asrun.ablate.digests import measure
from asrun.ablate.heap.callbacks import program_frames
from asrun.analysis.frames import is_users_code
from asrun.analysis.program import users_files
from asrun.recorder.user_code import OWN_PACKAGES, is_users_file

Kind = Literal["variables", "container", "instance", "library"]
_MOST_VALUES = 500_000
_LONG = 64
_MOST_BYTES = 1 << 26
_SIMPLE = (bool, int, float, complex, str, bytes, range, slice, os.PathLike, torch.dtype, np.generic)
_IGNORED = (ModuleType, type, FrameType, logging.Logger, logging.Handler, threading.Thread, weakref.ref)
_RECORDS = ("Namespace", "SimpleNamespace")
_CLOCK = re.compile(r"\d\d([-:_]?)\d\d\1\d\d|0x[0-9a-f]{6,}")


@dataclass(eq=False)
class Node:
    """An object that holds others, or the variables of a frame or a module."""

    value: Any
    kind: Kind
    path: str
    title: str
    parents: list["Place"] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)


class Place(NamedTuple):
    """One member of a node."""

    node: Node
    label: str
    """A name, or `[0]` for a place that has none."""

    @property
    def path(self) -> str:
        return f"{self.node.path}\0{self.label}"


class State:
    """The digest of every place that the user's modules, the stack and the process lead to."""

    def __init__(self, frame: FrameType) -> None:
        self.digests: dict[str, str] = {}
        self.tensors: set[str] = set()
        """The paths of floating-point tensors."""
        self.doubt: str | None = None
        self._nodes: dict[int, Node] = {}
        self._by_path: dict[str, Node] = {}
        self._waiting: deque[tuple[Node, Iterable[tuple[Any, Any]]]] = deque()
        for name, variables in {
            str(file.globals["__name__"]): file.globals for file in users_files()
        }.items():
            self._root(name, "variables", name, variables)
        for depth, each in enumerate(reversed(program_frames(frame))):
            kind = _variables_of(each.f_code)
            if each.f_locals is not each.f_globals:
                title = str(each.f_globals.get("__name__")).partition(".")[0]
                self._root(f"{depth} {each.f_code.co_name}", kind, title, dict(each.f_locals))
        self._root("process", "library", "the process", _of_the_process())
        self._walk()
        self._root("elsewhere", "container", "the program", self._out_of_sight())
        self._walk()

    def _out_of_sight(self) -> dict[str, Any]:
        """Find the user's objects and closures that only a library's globals, or native code, hold."""
        objects = [each for each in gc.get_objects() if id(each) not in self._nodes]
        kinds = set(filter(is_users_class, set(map(type, objects))))
        found = [
            each
            for each in objects
            if (type(each) in kinds or (type(each) is FunctionType and is_users_code(each.__code__)))
            and not _is_asruns(each)
        ]
        counts: Counter[str] = Counter()
        named = {}
        for each in found:
            name = each.__qualname__ if type(each) is FunctionType else type(each).__qualname__
            counts[name] += 1
            named[f"[{name} {counts[name]}]"] = each
        return named

    def _root(self, path: str, kind: Kind, title: str, variables: dict[str, Any]) -> None:
        node = self._nodes[id(variables)] = self._by_path[path] = Node(variables, kind, path, title)
        self._waiting.append((node, [(k, v) for k, v in variables.items() if not k.startswith("__")]))

    def _walk(self) -> None:
        while self._waiting:
            node, members = self._waiting.popleft()
            for key, value in members:
                place = Place(node, key if type(key) is str else f"[{_of_a_key(key) or len(node.labels)}]")
                node.labels.append(place.label)
                self.digests[place.path] = self._take(place, value)
            if len(self.digests) > _MOST_VALUES:
                self.doubt = "the program holds too many objects to follow"
                return

    def _take(self, place: Place, value: Any) -> str:
        """Return the digest of a value. One that holds others is queued, and stands for only its type."""
        if id(value) not in self._nodes:
            try:
                if (digest := _leaf(value)) is not None:
                    if issubclass(type(value), torch.Tensor) and value.is_floating_point():
                        self.tensors.add(place.path)
                    return digest
                kind, members = _open(value)
            except Exception:
                return type(value).__name__
            node = Node(value, kind, place.path, type(value).__name__)
            self._nodes[id(value)] = self._by_path[place.path] = node
            self._waiting.append((node, members))
        self._nodes[id(value)].parents.append(place)
        return getattr(value, "__qualname__", "") if type(value) is FunctionType else type(value).__name__

    def always_has(self, name: str, value: Any) -> bool:
        """Tell whether all that goes by this name has this value, and is the user's to change."""
        places = [Place(node, name) for node in self._by_path.values() if name in node.labels]
        is_own = all(place.node.kind != "library" for place in places)
        return is_own and {self.digests[place.path] for place in places} == {_leaf(value)}

    def changed(self, usual: dict[str, str]) -> Iterator[Place]:
        """Yield the places that are new, gone or different, but none on which unchanged runs disagree."""
        for node in self._by_path.values():
            if usual.get(node.path) != "":
                places = (Place(node, label) for label in node.labels)
                yield from (p for p in places if usual.get(p.path) not in ("", self.digests[p.path]))
        for path, digest in usual.items():
            if digest and path not in self.digests:
                owner, _, label = path.rpartition("\0")
                yield from [Place(self._by_path[owner], label)] if owner in self._by_path else ()


def _of_the_process() -> dict[str, Any]:
    """Return what libraries keep in globals that no walk would reach."""
    return {
        "random numbers": [random.getstate(), np.random.get_state()[1:3], torch.get_rng_state()],  # type: ignore[index]
        "environment": {name: value for name, value in os.environ.items() if not name.startswith("ASRUN_")},
        "torch's switches": [
            torch.are_deterministic_algorithms_enabled(),
            torch.backends.cudnn.benchmark,
            torch.backends.cudnn.deterministic,
            torch.is_anomaly_enabled(),
            torch.get_num_threads(),
        ],
        "logging": logging.getLogger().level,
    }


def _hash(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()[:12]


def _of_a_key(key: Any) -> str | None:
    return None if _is_an_address(key) or isinstance(key, torch.Tensor) else _leaf(key)


def _is_an_address(value: Any) -> bool:
    """Tell whether the value looks like a result of `id`, which differs between runs."""
    return type(value) is int and 1 << 44 < value < 1 << 48


def _leaf(value: Any) -> str | None:
    """Return the digest of a value that holds no other with a name, or None for one that must be opened."""
    kind = type(value)
    if _is_an_address(value):
        return "-"
    if value is None or issubclass(kind, _SIMPLE):
        text = _CLOCK.sub("", value) if kind is str and not value.isdigit() else value
        return _hash(repr(text).encode(errors="replace"))
    if issubclass(kind, type) and is_users_class(value):
        return None
    if issubclass(kind, _IGNORED) or _is_asruns(value):
        return str(value.__name__) if issubclass(kind, type) else "-"
    if issubclass(kind, torch.Tensor):
        return f"{measure([value])[0]} {value.requires_grad}"
    if issubclass(kind, np.ndarray) and value.dtype != object:
        every = 1 + value.nbytes // _MOST_BYTES
        return _hash(repr(value.shape).encode() + value.reshape(-1)[::every].tobytes())
    if kind is torch.Generator:
        return measure([value.get_state()])[0]
    if kind.__module__ == "datasets.arrow_dataset":  # Its fingerprint can differ with no row changed.
        return _of_rows(value)
    if kind in (list, tuple, dict, set, frozenset) and len(value) > _LONG:
        with suppress(ValueError):
            return _hash(marshal.dumps(value, 2))
    return None


def _of_rows(dataset: Any) -> str:
    tables = [each.table for each in (dataset.data, dataset._indices) if each is not None]
    every = 1 + dataset.data.nbytes // _MOST_BYTES
    kept = (table.take(range(0, len(table), every)) if every > 1 else table for table in tables)
    return _hash(repr((len(dataset), [table.to_pydict() for table in kept])).encode(errors="replace"))


def attributes(value: Any) -> dict[str, Any]:
    """Return an object's attributes, without running any of its code."""
    found: dict[str, Any] = {}
    with suppress(AttributeError):
        found |= object.__getattribute__(value, "__dict__")
    for kind in type(value).__mro__:
        for name in vars(kind).get("__slots__", ()):
            with suppress(AttributeError):
                found |= {} if name.startswith("__") else {name: object.__getattribute__(value, name)}
    return found


def _is_asruns(value: Any) -> bool:
    is_function = type(value) is FunctionType
    module = value.__globals__.get("__name__") if is_function else type(value).__module__
    return str(module).partition(".")[0] in OWN_PACKAGES


def is_users_class(kind: type) -> bool:
    module = str(getattr(kind, "__module__", ""))
    file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
    return is_users_file(file or "<")


def _open(value: Any) -> tuple[Kind, Iterable[tuple[Any, Any]]]:
    """Return what kind of holder a value is, and its members with their keys."""
    kind = type(value)
    if kind.__module__.startswith("omegaconf.") and "_content" in vars(value):
        content = vars(value)["_content"]
        items = content.items() if isinstance(content, dict) else enumerate(content or ())
        return "container", [(key, vars(node).get("_val", node)) for key, node in items]
    if issubclass(kind, type):
        return "variables", [(name, each) for name, each in vars(value).items() if not name.startswith("_")]
    if issubclass(kind, dict):
        return "container", list((attributes(value) | dict(dict.items(value))).items())
    if issubclass(kind, (list, tuple, deque)):
        names = getattr(kind, "_fields", range(len(value)))
        return "container", list(zip(names, value, strict=False))
    if issubclass(kind, (set, frozenset)):
        return "container", [(item, item) for item in value]
    if kind.__name__ in _RECORDS:
        return "container", attributes(value).items()
    if kind is FunctionType:
        return _variables_of(value.__code__), _of_a_function(value)
    if kind is GeneratorType:
        return _variables_of(value.gi_code), dict(value.gi_frame.f_locals if value.gi_frame else {}).items()
    if kind is MethodType:
        return "container", [(0, value.__self__), (1, value.__func__)]
    if own := attributes(value):
        inner = [(0, value.getstate())] if issubclass(kind, random.Random) else []
        if hasattr(kind, "cache_info"):  # What `lru_cache` keeps is in no attribute.
            inner = list(enumerate(each for each in gc.get_referents(value) if type(each) is not type))
        return "instance" if is_users_class(kind) else "library", [*own.items(), *inner]
    inside = [each for each in gc.get_referents(value) if not isinstance(each, type)]
    return "library", list(enumerate(inside or [pickle.dumps(value)]))


def _variables_of(code: CodeType) -> Kind:
    return "variables" if is_users_code(code) else "library"


def _of_a_function(function: FunctionType) -> list[tuple[Any, Any]]:
    """List the variables of a closure, and the defaults of a function of the user's."""
    code, found = function.__code__, list[tuple[Any, Any]]()
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):
            found.append((name, cell.cell_contents))
    if is_users_code(code):
        names = reversed(code.co_varnames[: code.co_argcount])
        found += zip(names, reversed(function.__defaults__ or ()), strict=False)
        found += (function.__kwdefaults__ or {}).items()
    return found
