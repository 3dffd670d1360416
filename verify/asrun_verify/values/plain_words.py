"""Tells by its shape whether a word is one that people write in settings, and so is harmless to publish.

Names of models, classes, dtypes and files are made of pronounceable words, short abbreviations and numbers.
Generated keys are not, and neither are most passwords. Nothing here knows any provider's format.
"""

import re

from asrun_verify.values.patterns import Pattern

_RUN = Pattern(r"[A-Za-z0-9]+")
_PIECE = Pattern(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
_UNPRONOUNCEABLE = Pattern(
    r"^[^aeiouy]*$|[^aeiouy]{6}|q[^uwal_]|j[^aeiou]|[^aeioubdn]j|z[^aeiouyzl]|[^aeiouyn]x|x[^aeiouyptcl]|v[^aeiouyl]"
)
_ABBREVIATION = Pattern(r"[A-Z]{2,8}|[A-Z]?[a-z]{1,5}")
_SHORT, _LONG = 8, 20
"""A shorter run of letters and digits than the first is no key. One as long as the second is no mere id."""
_LONGER_THAN_A_WORD = 16
_MOST_ABBREVIATED = 3
_HEX = Pattern(r"(?i)(?=.*\d)[0-9a-f]{8,}")
_UUID = Pattern(r"(?i)[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_SERIAL = Pattern(r"\w{4}(-\w{4}){3,}|\w{5}(-\w{5}){3,}|\w{6}(-\w{6}){2,}")
_DIGEST = Pattern(r"[0-9a-f]{32}|[0-9a-f]{40}|[0-9a-f]{64}")
_FILE = Pattern(r".*\.[a-z][a-z0-9]{1,10}")
_START_OF_A_PATH = Pattern(r"(\.{0,2}|~|[A-Z]:|\w{2,10}:/)[/\\]+\.?|")
_WITH_A_PASSWORDS_SIGNS = Pattern(
    r"(?!\$[a-z_]+\d?$)(?=.*[A-Za-z])(?=.*\d)[^\\([{<]*(?<![.*])([!$%^&*?@]|#(?!\d+$))[^\\([{<]*"
)
_WORD_AND_YEAR = Pattern(r"(?=.*[a-z])(?=.*[A-Z]).*[A-Za-z]\d{4}.*")


def is_plain(word: str, is_a_label: bool = False) -> bool:
    """Tell whether a text with no white space is harmless. A label or a path may hold short ids."""
    runs = _RUN.findall(word)
    if is_a_label or is_a_path(word):
        return all(len(run) < _LONG or _is_readable(run) or _DIGEST.fullmatch(run) for run in runs)
    if _UUID.search(word) or _WITH_A_PASSWORDS_SIGNS.fullmatch(word) or _WORD_AND_YEAR.fullmatch(word):
        return False
    is_a_serial = _SERIAL.fullmatch(word) and not all(run.isdigit() or _is_a_word(run) for run in runs)
    return not is_a_serial and all(len(run) < _SHORT or _is_readable(run) for run in runs)


def is_a_path(word: str) -> bool:
    """Tell whether a text is a path, by its form alone, so that the answer is the same on every machine."""
    if word.startswith(("http:", "https:")):
        return False
    rest = word[_START_OF_A_PATH.match(word).end() :]  # type: ignore[union-attr]
    first = next(iter(_RUN.findall(rest)), "")
    names = [run for run in _RUN.findall(rest) if len(run) > 3]
    is_mixed = bool(names) and not any(run.islower() or run.isdigit() or _is_readable(run) for run in names)
    begins_plainly = (
        not is_mixed and "+" not in word and (first.islower() or first.isdigit() or _is_readable(first))
    )
    return bool(_FILE.fullmatch(word) and "@" not in word) or (
        bool(re.search(r"[/\\]", word)) and begins_plainly
    )


def _is_readable(run: str) -> bool:
    """Tell whether a run of letters and digits changes case, and between the two, as seldom as a name does.

    The more often it does, or the longer it is, the more of it must be words that can be pronounced.
    """
    pieces = _PIECE.findall(run)
    numbers = sum(map(str.isdigit, pieces))
    if re.fullmatch(r"[a-z]{0,2}\d+[A-Za-z]?|\d+[xT]\d+Z?", run):
        return len(run) < _LONG  # A number, a time, or a size such as 1024x1024.
    if _HEX.fullmatch(run) or len(run) <= (2 if len(run) < _LONGER_THAN_A_WORD else 2.9) * len(pieces):
        return False
    words = sum(len(piece) for piece in pieces if _is_a_word(piece))
    short = sum(len(piece) for piece in pieces if _ABBREVIATION.fullmatch(piece) and not _is_a_word(piece))
    if len(run) < _LONGER_THAN_A_WORD and numbers < 2:
        is_abbreviated = len(pieces) <= 3 and short >= len(run) / 2
        return 3 * words >= len(run) or is_abbreviated or (len(pieces) == 1 and len(run) == _SHORT)
    return words + min(short, _MOST_ABBREVIATED) >= 0.7 * len(run)


def _is_a_word(piece: str) -> bool:
    vowels = sum(map(piece.lower().count, "aeiouy"))
    return (
        3 <= len(piece) <= 24 and 5 * vowels >= len(piece) - 2 and not _UNPRONOUNCEABLE.search(piece.lower())
    )
