"""Records who encodes in `datasets.map`, and whether cached examples are what encoding would give now."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any, NamedTuple

from asrun.capture import named_files
from asrun.instrument.evidence import emit, evidence_missing, log
from asrun.instrument.patch import Watch, arguments, wrap
from asrun.instrument.registry import Hook
from asrun.instrument.session import SESSION, Watcher
from asrun.probes.files import touched_files
from asrun.probes.forked import in_a_fork
from asrun.probes.randomness import undisturbed
from asrun.probes.tokens.templates import TemplateRenderer
from asrun.recorder.stamps import is_worker
from asrun_schema.probe_evidence.data import CacheHit, MapShard
from asrun_schema.probe_evidence.inputs import FileOpened

_EXAMPLES_AGAIN = 8
_LARGEST_BATCH_AGAIN = 10_000
_TOKEN_COLUMN = re.compile(r"(\w+_)?(input_ids|ids|labels|masks?)")


class DatasetCache(Watcher):
    """Watches `datasets.map`, and the data files that `datasets` reads natively or finds in its cache."""

    def __init__(self) -> None:
        self.is_encoding_again = False
        """This is true while asrun itself calls the script's encoding."""

    def hooks(self) -> list[Hook]:
        return [
            Hook("datasets.arrow_dataset", _install, [CacheHit]),
            Hook("datasets.builder", _install_builder, [FileOpened]),
        ]

    @contextmanager
    def encoding_again(self) -> Iterator[None]:
        """Let the block call the script's encoding without a trace in random numbers, record or terminal."""
        import datasets

        quiet = datasets.are_progress_bars_disabled()
        self.is_encoding_again = True
        datasets.disable_progress_bars()
        try:
            with undisturbed(), log().muting():
                yield
        finally:
            self.is_encoding_again = False
            if not quiet:
                datasets.enable_progress_bars()


def _install(module: ModuleType) -> None:
    wrap(module.Dataset, "map", _mapping, CacheHit)
    wrap(module.Dataset, "_map_single", _mapping_a_shard, MapShard)


def _install_builder(module: ModuleType) -> None:
    wrap(module.DatasetBuilder, "as_dataset", _loading, FileOpened)
    wrap(module.DatasetBuilder, "as_streaming_dataset", _loading, FileOpened)


def _loading(builder: Any, *_: Any, **__: Any) -> None:
    by_split = builder.config.data_files or {}
    files = [str(path) for paths in by_split.values() for path in paths]
    named_files.loaded(files)
    for path in files:
        touched_files.note(path)


def _mapping_a_shard(*args: Any, **kwargs: Any) -> None:
    if not SESSION.watcher(DatasetCache).is_encoding_again:
        shard = kwargs.get("rank") if is_worker() else None
        emit(MapShard(shard, len(args[0] if args else kwargs["shard"])), "datasets.map")


def _mapping(dataset: Any, *args: Any, **kwargs: Any) -> Watch:
    """Watch a call of `map`. If its result is in files that are older than the call, check that cache."""
    began = time.time()
    with SESSION.watcher(TemplateRenderer).encoding():
        result = yield
        paths = [entry["filename"] for entry in result.cache_files]
        own = {entry["filename"] for entry in dataset.cache_files}
        # A file's time can lag the clock by a tick, and a fresh file that looks old only costs a second look.
        if (
            not SESSION.watcher(DatasetCache).is_encoding_again
            and paths
            and not own & set(paths)
            and all(os.path.getmtime(path) < began for path in paths)
        ):
            _encode_again(dataset, arguments(type(dataset).map, args, kwargs), result, len(paths))


class _Encodings(NamedTuple):
    """Holds the token columns of the first examples from two calls of the function, and what it rendered."""

    first: dict[str, list[Any]]
    second: dict[str, list[Any]]
    is_templated: bool
    templates: list[str]


def _encode_again(dataset: Any, options: dict[str, Any], cached: Any, shards: int) -> None:
    """Encode the first examples again, and record how many of the cached ones differ.

    A batched function gets its whole first batch again, because it may pad or join examples within it.
    The function runs in a fork, since it may draw from a generator of the script's, or count its calls.
    """
    columns = [name for name in cached.column_names if _TOKEN_COLUMN.fullmatch(name)]
    if not any("ids" in name for name in columns):
        return
    shard = -(-len(dataset) // shards)
    size = options.get("batch_size", 1000) if options.get("batched") else _EXAMPLES_AGAIN
    size = min(shard, size if size and size > 0 else shard)
    if size > _LARGEST_BATCH_AGAIN:
        evidence_missing(
            [CacheHit], "cached examples were reused, and their first batch is too large to encode again"
        )
        return
    options |= {
        "num_proc": None,
        "keep_in_memory": True,
        "cache_file_name": None,
        "load_from_cache_file": False,
    }
    renderer = SESSION.watcher(TemplateRenderer)

    def encode_twice() -> _Encodings:
        renders = renderer.renders
        with SESSION.watcher(DatasetCache).encoding_again():
            head = dataset.select(range(size), keep_in_memory=True)
            both = [_head(head.map(**options | {"new_fingerprint": "again"}), columns) for _ in range(2)]
        return _Encodings(both[0], both[1], renderer.renders > renders, renderer.rendered())

    if (encodings := in_a_fork(encode_twice)) is None:
        reason = "cached examples were reused, and the function that made them did not run in a fork"
        evidence_missing([CacheHit], reason)
        return
    first, second, is_templated, templates = encodings
    renderer.add_rendered(templates)
    if first != second:
        evidence_missing([CacheHit], "cached examples were reused, and the function that made them is random")
        return
    kept, count = _head(cached, columns), len(first[columns[0]])
    differing = {name: sum(a != b for a, b in zip(first[name], kept[name], strict=False)) for name in columns}
    stale = {name: rows for name, rows in differing.items() if rows}
    emit(CacheHit(count, stale, is_templated), "datasets.map")


def _head(dataset: Any, columns: list[str]) -> dict[str, list[Any]]:
    rows = dataset.with_format(None)[:_EXAMPLES_AGAIN]
    return {name: rows[name] for name in columns}
