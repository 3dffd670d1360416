"""Makes the keys of `asrun.cache_key`, and the stamps that say what a cache was built under."""

import functools
import hashlib
import inspect
import json
import os
import time
from pathlib import Path
from typing import Any

import msgspec

from asrun.publishing.launches import read_spool_folder
from asrun.recorder import journal
from asrun.recorder.atomic import write_whole
from asrun.recorder.content import recordable
from asrun.recorder.spool import SpoolFolder
from asrun.recorder.stamps import is_replaying_main
from asrun_schema.evidence import Observation
from asrun_schema.manifest import Field
from asrun_schema.probe_evidence.data import CacheUse
from asrun_schema.values import pack
from asrun_verify.settings.naming.aliases import setting_of
from asrun_verify.settings.table import SETTINGS
from asrun_verify.values.plain_data import members_of

_SHORT_NAMES = {"data": "train_data", "template": "chat_template", "mask": "loss_mask"}


class _Relay(msgspec.Struct):
    name: str
    value: Any
    times: int
    by_worker: bool


class _Stamp(msgspec.Struct):
    """Says what a cache was built under, and is kept beside it. Values are packed, and stored under both a
    field's name and its setting.
    """

    parts: dict[str, str]
    built_under: dict[str, Any]
    observed: list[_Relay] = []


_fields: dict[str, Field] = {}
_building: dict[Path, tuple[_Stamp, float]] = {}


def cache_key(cache: str | os.PathLike[str], /, **parts: Any) -> str:
    """Return a key derived from the content of everything that gives a cached thing its meaning.

    `cache` is where the thing is kept, with `{key}` standing for the key: `"cache/{key}"`. Name the parts
    after the run's fields. A part may be a `Path`, a tokenizer, a function (its source), a `datasets` dataset
    or plain data. While nothing exists at `cache`, a stamp is written beside it; once something does, the
    stamp is recorded as evidence, and contradicts any field that has changed since.
    """
    if not parts:
        raise TypeError("cache_key needs the parts that the cache depends on, such as data= and tokenizer=")
    digests = {_SHORT_NAMES.get(name, name): _digest(name, value) for name, value in parts.items()}
    key = _sha256(digests)[:32]
    path = Path(os.fspath(cache).replace("{key}", key)).absolute()
    log = journal.current()
    try:
        if not is_replaying_main():
            _use(path, digests, parts, log)
    except (OSError, msgspec.DecodeError) as error:
        journal.warn(f"the stamp of cache {path.name} is unusable: {error}")
        _report(log, path, digests, True, None)
    return key


def _sha256(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _digest(name: str, value: Any) -> str:
    """Digest one part of a key.

    Raises `TypeError` for a value whose content cannot be told: leaving it out is the fault to prevent.
    """
    if isinstance(value, os.PathLike):
        return str(recordable(value).sha256)
    if isinstance(value, (str, bytes)):
        return hashlib.sha256(
            value.encode("utf-8", "surrogatepass") if isinstance(value, str) else value
        ).hexdigest()
    if value is None or isinstance(value, (bool, int, float)):
        return _sha256([type(value).__name__, repr(value)])
    if isinstance(value, (list, tuple, set, frozenset)):
        items = [_digest(name, item) for item in value]
        return _sha256(sorted(items) if isinstance(value, (set, frozenset)) else items)
    if (members := members_of(value)) is not None:
        return _sha256({repr(key): _digest(name, item) for key, item in members.items()})
    return _digest(name, _meaning(name, value))


def _meaning(name: str, value: Any) -> Any:
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if hasattr(value, "get_vocab"):
        return _tokenizer_meaning(value)
    if hasattr(value, "_fingerprint") and hasattr(value, "iter"):
        return [_digest(name, repr(batch)) for batch in value.with_format(None).iter(1000)]
    if inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value):
        try:
            return inspect.getsource(value)
        except (OSError, TypeError):
            raise TypeError(
                f"cache_key: the source of {name} cannot be read; pass its file or a version"
            ) from None
    raise TypeError(
        f"cache_key: the content of {name}, a {type(value).__name__}, cannot be told; pass its file"
    )


def _tokenizer_meaning(tokenizer: Any) -> Any:
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    rules = json.loads(backend.to_str()) if hasattr(backend, "to_str") else tokenizer.get_vocab()
    if hasattr(backend, "to_str"):  # A call with truncation or padding leaves its options behind in these.
        rules |= {"truncation": None, "padding": None}
    names = ("chat_template", "special_tokens_map", "padding_side", "truncation_side", "model_max_length")
    return [_sha256(rules), *(str(getattr(tokenizer, name, None)) for name in names)]


def _stamp_path(cache: Path) -> Path:
    return cache.with_name(cache.name + ".asrun.json")


def _use(path: Path, digests: dict[str, str], parts: dict[str, Any], log: journal.Journal | None) -> None:
    if not path.exists() or (path.is_dir() and not any(path.iterdir())):
        files = {name: recordable(part) for name, part in parts.items() if isinstance(part, os.PathLike)}
        under = {_SHORT_NAMES.get(name, name): pack(content) for name, content in files.items()}
        _building[path] = _Stamp(digests, under), time.time()
        _restamp(path)
        _report(log, path, digests, False, None)
    elif not _stamp_path(path).exists():
        _report(log, path, digests, True, None)
    else:
        stamp = msgspec.json.decode(_stamp_path(path).read_bytes(), type=_Stamp)
        _report(log, path, digests, True, stamp.built_under)
        if log and path not in _building:
            _relay(log, path, stamp)


def _report(
    log: journal.Journal | None, path: Path, digests: dict[str, str], reused: bool, under: Any
) -> None:
    if log:
        names = sorted({*digests, *filter(None, map(setting_of, digests))})
        use = {"cache": path.name, "parts": names, "reused": reused, "built_under": under}
        log.write(Observation(log.site(CacheUse.name, "artifact", f"the stamp of cache {path.name}"), use))


def _relay(log: journal.Journal, path: Path, stamp: _Stamp) -> None:
    """Record what the workers saw when they built the cache, since none runs on a cache hit."""
    for seen in stamp.observed if log.stamp.rank == 0 else ():
        site = log.site(seen.name, "artifact", f"the stamp of cache {path.name}", relayed=seen.by_worker)
        log.write(Observation(site, seen.value, None, seen.times))


def _shaping(stamp: _Stamp) -> list[Field]:
    names = {*stamp.parts, *filter(None, map(setting_of, stamp.parts))}
    names |= {row.name for row in SETTINGS.values() if row.shapes_cache}
    return [field for field in _fields.values() if field.name in names or field.setting in names]


def _restamp(path: Path) -> None:
    stamp = _building[path][0]
    for field in _shaping(stamp):
        stamp.built_under |= {field.name: field.value, field.setting or field.name: field.value}
    write_whole(_stamp_path(path), msgspec.json.encode(stamp))


def configured(field: Field) -> None:
    """Take note of a configured field.

    A field that is configured for the first time after the key was taken still shaped this build.
    """
    known = field.name in _fields
    _fields[field.name] = field
    for path in () if known else _building:
        _restamp(path)


def settle(spool_folder: SpoolFolder, log: journal.Journal) -> None:
    """Add to each stamp what was observed, outside steps, from when its build began."""
    spooled = read_spool_folder(spool_folder) if _building else []
    for path, (stamp, began) in list(_building.items()):
        names = {field.name for field in _shaping(stamp)} | set(stamp.parts)
        processes = [s.process for s in spooled if s.process.stamp.started >= began or s.path == log.path]
        seen = [one for p in processes for name in names for one in p.seen.get(name, []) if one.step is None]
        stamp.observed = _folded([one for one in seen if one.site.label == "reported"], log.stamp.id)
        write_whole(_stamp_path(path), msgspec.json.encode(stamp))


def _folded(seen: list[Any], home: str) -> list[_Relay]:
    """Count equal observations together. One of the config, made in the configuring process, is not passed
    on.
    """
    relays: dict[tuple[str, str, bool], _Relay] = {}
    for one in seen:
        by_worker = one.stamp.id != home
        if by_worker or isinstance(one.value, dict):
            key = one.site.name, repr(one.value), by_worker
            relays.setdefault(key, _Relay(key[0], pack(one.value), 0, by_worker)).times += one.times
    return list(relays.values())


def forget() -> None:
    _fields.clear()
    _building.clear()
