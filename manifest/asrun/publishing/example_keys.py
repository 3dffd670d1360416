"""Makes the digests of examples useless to whoever reads a published record.

A plain digest gives back an example that can be guessed, such as a form letter with four digits in it. So the
published digests are keyed with a secret that stays on the user's machine. Equal examples still have equal
digests in all ranks, epochs and resumed launches of one training, which is all that the checks need.
"""

import hashlib
from collections.abc import Iterable, Iterator

import msgspec

from asrun.recorder.secret import users_secret
from asrun_schema.probe_evidence.data import Samples
from asrun_schema.probe_evidence.evaluation import Evaluation


class ExampleKey:
    """The key of one training. Another training has another, so that two records cannot be compared."""

    def __init__(self, first_launch: str) -> None:
        self._key = hashlib.blake2b(first_launch.encode(), key=users_secret()).digest()

    def _keyed(self, value: object, size: int) -> bytes:
        return hashlib.blake2b(repr(value).encode(), key=self._key, digest_size=size).digest()

    def applied_to(self, lines: Iterable[bytes]) -> Iterator[bytes]:
        """Give the lines of a spooled evidence file as they may be published."""
        names: dict[bytes, str] = {}
        for line in lines:
            if line.startswith(b'["site",') and line.endswith(b"\n"):
                _, number, name, *_ = msgspec.json.decode(line)
                if name in (Samples.name, Evaluation.name):
                    names[b'["o",%d,' % number] = name
            elif line.startswith(b'["o",') and (name := names.get(line[: line.find(b",", 5) + 1])):
                # Of a row that was cut off, only the beginning is kept, by which a reader knows that it was.
                line = self._row(name, line) if line.endswith(b"\n") else line[:5]
            yield line

    def _row(self, name: str, line: bytes) -> bytes:
        row = msgspec.json.decode(line)
        seen = row[2]
        if name == Samples.name:
            seen["rows"] = [int.from_bytes(self._keyed(digest, 4), "big") for digest in seen["rows"]]
            seen["key"] = self._keyed("the id of this key", 8).hex()
        else:
            seen |= {part: self._keyed(seen[part], 8).hex() for part in ("digest", "named") if part in seen}
        return msgspec.json.encode(row) + b"\n"
