"""Hashes a folder's bytes with SHA-256, in pieces and on all cores, as a lower bound for verifying it."""

import hashlib
import os
import sys
import threading

PIECE, BLOCK = 32 << 20, 1 << 20


def work(pieces) -> None:
    buffer = memoryview(bytearray(BLOCK))
    for path, start, end in pieces:
        digest, file = hashlib.sha256(), os.open(path, os.O_RDONLY)
        for at in range(start, end, BLOCK):
            digest.update(buffer[: os.preadv(file, [buffer], at)])
        os.close(file)


if __name__ == "__main__":
    paths = [os.path.join(folder, name) for folder, _, names in os.walk(sys.argv[1]) for name in names]
    sizes = {path: os.path.getsize(path) for path in paths}
    pieces = [
        (path, at, min(at + PIECE, size)) for path, size in sizes.items() for at in range(0, size, PIECE)
    ]
    # Threads slow the hashing of small files down, so they get the quicker way.
    count = len(os.sched_getaffinity(0)) if max(sizes.values()) > BLOCK else 1
    queue = iter(pieces)
    for _ in range(count):
        threading.Thread(target=work, args=(queue,)).start()
