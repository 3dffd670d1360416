"""The rows of the file log that wait in the spool until the command has ended.

All the processes of one machine append to one file. It holds paths, and is never published.
"""

import os
from typing import NamedTuple, TypeVar

import msgspec

from asrun.recorder.spool import TOUCHED, SpoolFolder
from asrun.recorder.stamps import host_id


class OpenedFile(NamedTuple):
    """A file that a process read or wrote before it trained.

    It is stored as a bare pair, which is also what the spools of earlier versions hold.
    """

    path: str
    written: bool


class GivenToProgram(msgspec.Struct, frozen=True, tag="given"):
    """A path that another program, such as `cp`, was given once a training had begun."""

    path: str


class OtherNetwork(msgspec.Struct, frozen=True, tag="other network"):
    """A folder that got the weights of another network than the trained one, such as a teacher."""

    path: str


FileRecord = OpenedFile | GivenToProgram | OtherNetwork
Record = TypeVar("Record", bound=FileRecord)


def own_file(spool_path: str) -> str:
    """Name the file of a spool folder to which this machine's processes append."""
    return os.path.join(spool_path, f"{TOUCHED}-{host_id()}")


def append(file: str, record: FileRecord) -> None:
    """Add a row in one write, so that a killed process loses none and no two rows mix."""
    with open(file, "ab", buffering=0) as opened:
        opened.write(msgspec.json.encode(record) + b"\n")


def read(kind: type[Record], spool_folder: SpoolFolder) -> list[Record]:
    """List the command's rows of one kind without repeats, in the order in which each machine wrote them."""
    records = map(msgspec.json.Decoder(FileRecord).decode, spool_folder.lines(TOUCHED))
    return [record for record in records if isinstance(record, kind)]
