"""Finds a log that spans launches, by the line that `manifest run` prints when it begins one."""

import re
from collections.abc import Iterator
from typing import BinaryIO

from asrun_schema.manifest import Seal
from asrun_verify.errors import Unobserved
from asrun_verify.storage.parsed_files import Files
from asrun_verify.values.wording import listed
from asrun_verify.verdicts import Finding

_MARKER = re.compile(rb"asrun: launch (\d{8}T\d{6}Z-[0-9a-f]{6}) begins")
_BLOCK = 1 << 20


def marker(launch: str) -> str:
    return f"asrun: launch {launch} begins"


def begins_a_launch(text: bytes) -> bool:
    return bool(_MARKER.search(text))


def _launches_in(file: BinaryIO, _size: int) -> list[str]:
    found: dict[str, None] = {}
    tail = b""
    while block := file.read(_BLOCK):
        found |= dict.fromkeys(match.decode() for match in _MARKER.findall(tail + block))
        tail = block[-64:]
    return list(found)


def spanning(seal: Seal, files: Files, nodes: int) -> Iterator[Finding]:
    """Report each log that holds the output of several launches.

    Each node of one launch may print its line into a shared log.
    """
    logs = [
        file.path
        for file in seal.files
        if file.role == "log" and not re.search(r"tfevents|\.csv$", file.path)
    ]
    for path in logs:
        try:
            launches = files.stream(path, _launches_in)
        except Unobserved:
            continue
        if len(launches) > nodes:
            message = (
                f"{path} holds the output of several launches ({listed(launches, 3)}), so old lines can be "
                "mistaken for new ones"
            )
            yield Finding("log-spans-launches", "warning", message, path=path)
