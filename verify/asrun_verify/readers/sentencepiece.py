"""Reads the tokens of a SentencePiece `tokenizer.model`, which is a protocol buffer."""

from collections.abc import Iterator

from asrun_verify.errors import Unreadable

_NUMBER, _BYTES = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


def read_pieces(data: bytes) -> list[str]:
    """Return the tokens in the order of their ids. Each is the first field of one of the first fields."""
    pieces = [next(_first_fields(each), b"").decode("utf-8", "replace") for each in _first_fields(data)]
    if not pieces:
        raise Unreadable("it is no SentencePiece model")
    return pieces


def _first_fields(data: bytes) -> Iterator[bytes]:
    place = 0
    while place < len(data):
        key, place = _number(data, place)
        if key & 7 == _NUMBER:
            _, place = _number(data, place)
        elif key & 7 == _BYTES:
            length, start = _number(data, place)
            place = start + length
            if key >> 3 == 1:
                yield data[start:place]
        elif key & 7 in _FIXED_SIZES:
            place += _FIXED_SIZES[key & 7]
        else:
            raise Unreadable("it is no SentencePiece model")
    if place > len(data):
        raise Unreadable("it is cut short, or no SentencePiece model")


def _number(data: bytes, start: int) -> tuple[int, int]:
    """Read a number of seven bits to the byte, and return it with the place after it."""
    number = 0
    for count, byte in enumerate(data[start : start + 10]):
        number |= (byte & 127) << 7 * count
        if byte < 128:
            return number, start + count + 1
    raise Unreadable("it is cut short, or no SentencePiece model")
