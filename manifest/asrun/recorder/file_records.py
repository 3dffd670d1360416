"""The rows of the file log that wait in the spool until the command has ended.

All the processes of one machine append to one file. It holds paths, and is never published.
"""

import os
import re
from collections.abc import Sequence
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


class MaybeAnInput(msgspec.Struct, frozen=True, tag="maybe"):
    """A file that was read once training had begun, or a path that another program was given."""

    path: str
    was_read: bool
    """If so, a folder stands for all of its files."""


class NewWhenRead(msgspec.Struct, frozen=True, tag="new"):
    """A weights file that was absent when it was first opened to be read, or that the command had written."""

    path: str


class WatchedFile(msgspec.Struct, frozen=True, tag="watched"):
    """A file that the kernel watched while the command ran, and whether any program read it as it was."""

    path: str
    was_read: bool


FileRecord = OpenedFile | GivenToProgram | OtherNetwork | MaybeAnInput | NewWhenRead | WatchedFile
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
    return [record for record in read_all(spool_folder) if isinstance(record, kind)]


def read_all(spool_folder: SpoolFolder) -> list[FileRecord]:
    return list(map(msgspec.json.Decoder(FileRecord).decode, spool_folder.lines(TOUCHED)))


def paths_among(command: Sequence[str], start: str = "") -> list[str]:
    """Take each argument of a command or a shell line for a path, which need not exist."""
    arguments = (each for text in command for each in (text, *re.findall(r"[^\s=;&|<>'\"]+", text)))
    paths = (os.path.join(start, each) for each in arguments if each and not each.startswith("-"))
    return list(dict.fromkeys(map(os.path.abspath, paths)))
