"""Reads what an offline W&B run holds, from the file that `wandb sync` uploads.

The verdict goes into a second such file. Syncing that one replaces the run's summary and its exit code, and
with some releases its config, so it has to repeat them. The client has no reader for these files.
"""

import json
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

_MAGIC, _BLOCK = b":W&B", 32768
_HEADER = struct.Struct("<IHB")
"""A chunk's checksum, length and kind, as in LevelDB's log. The file's own header is as long."""
_ENDS_A_RECORD = (1, 4)


@dataclass
class OfflineRun:
    """Holds the parts of a run that a later sync would replace."""

    config: dict[str, Any] = field(default_factory=dict)
    summary: dict[str, Any] = field(default_factory=dict)
    axes: dict[str, str] = field(default_factory=dict)
    """The x-axis of each metric that the script gave one."""
    exit_code: int = 1
    """A run that never ended counts as failed."""


def _records(path: str) -> Iterator[bytes]:
    with open(path, "rb") as file:
        if not file.read(_HEADER.size).startswith(_MAGIC):
            raise ValueError(f"asrun does not know the format of {path}")
        record = b""
        while True:
            if (left := -file.tell() % _BLOCK) < _HEADER.size:
                file.read(left)
            if len(header := file.read(_HEADER.size)) < _HEADER.size:
                return
            _, length, kind = _HEADER.unpack(header)
            record += (chunk := file.read(length))
            if kind in _ENDS_A_RECORD and len(chunk) == length:
                yield record
                record = b""


def _update(values: dict[str, Any], items: Iterable[Any]) -> None:
    for item in items:
        *sections, key = item.nested_key or [item.key]
        place = values
        for section in sections:
            if not isinstance(place.get(section), dict):
                place[section] = {}
            place = place[section]
        place[key] = json.loads(item.value_json)


def read(path: str) -> OfflineRun:
    """Read a run's `.wandb` file. A metric that has no summary of its own has its last value."""
    parse = import_module("wandb.proto.wandb_internal_pb2").Record.FromString
    run, logged = OfflineRun(), dict[str, Any]()
    for record in map(parse, _records(path)):
        _update(run.config, [*record.run.config.update, *record.config.update])
        _update(run.summary, record.summary.update)
        _update(logged, record.history.item)
        if record.metric.step_metric:
            run.axes[record.metric.name or record.metric.glob_name] = record.metric.step_metric
        if record.HasField("exit"):
            run.exit_code = record.exit.exit_code
    run.summary = logged | run.summary
    for values in (run.config, run.summary):
        values.pop("_wandb", None)
    return run
