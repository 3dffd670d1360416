"""Keeps of a setting's text only what is known to be harmless, by its name, its place and its shape."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from asrun_verify.values.patterns import Pattern
from asrun_verify.values.plain_words import is_a_path, is_plain
from asrun_verify.values.secret_names import is_secret, is_secret_name
from asrun_verify.values.secrets import REDACTED

_OF_A_LABEL = Pattern(
    r"(?i)(.*[._-])?(name|tags?|label|project|group|experiment|exp|description|notes?|comments?|version|revision"
    r"|rev|ref|branch|commit|sha\d*|md5|hash|digest|checksum|fingerprint|(run|job|sweep|trial|model|wandb|repo)_id"
    r"|model|dataset|data|tokenizer|path|file|dir|class|cls|type|dtype|arch(itecture)?|implementation|target_)s?"
)
"""The value of such a key names something, and may have a short id in it."""
_OF_A_COMMAND = Pattern(r"(?i)(.*[._-])?(cmds?|commands?|hooks?|shell|setup)")
_OF_EXAMPLES = Pattern(
    r"(?i)(.*[._-])?(examples|samples|(few_?)?shots|demos|demonstrations|messages|conversations|dialog(ue)?s"
    r"|utterances|rows|records)(\..*)?"
)
_IN_A_COMMAND = Pattern(r"(^|\s)(--?[A-Za-z]|&&|login\s)")
_FLAG = Pattern(r"--?[A-Za-z][\w.-]*")
_ASSIGNMENT = Pattern(r"([-+]{0,2}[A-Za-z_][\w.-]*=)(.+)")
_URL = Pattern(r"""["']?https?://""")
"""`publishable` has judged such a word already."""
_BEFORE_A_PROGRAM = ("&&", "||", "|", ";")
_SHORTEST_PASSWORD = 6


def harmless_part(text: str, name: str) -> str:
    """Hide each word of a setting's text that may be a credential, though it has no known format."""
    words, is_a_label = text.split(" "), bool(_OF_A_LABEL.fullmatch(name))
    is_a_command = len(words) > 1 and bool(_OF_A_COMMAND.fullmatch(name) or _IN_A_COMMAND.search(text))
    if is_a_command and not is_a_label and not is_a_template(text):
        words = list(_without_operands(without_announced(words)))
    return " ".join(_by_shape(word, is_a_label) for word in words)


def _by_shape(word: str, is_a_label: bool) -> str:
    if assignment := _ASSIGNMENT.fullmatch(word):
        return assignment[1] + _by_shape(
            assignment[2], is_a_label or bool(_OF_A_LABEL.fullmatch(assignment[1][:-1]))
        )
    return word if _URL.match(word) or is_plain(word, is_a_label) else REDACTED


def _without_operands(words: Sequence[str]) -> Iterator[str]:
    """Hide each word of a command line that nothing names: only its program knows what it is for.

    Programs, subcommands, flags, paths, numbers, short words and the values of long flags stay.
    """
    place = 0
    for at, word in enumerate(words):
        before = words[at - 1] if at else ""
        is_glued = re.fullmatch(r"-[A-Za-z][^=]{5,}", word) is not None
        is_named = (
            word.startswith("--")
            or _ASSIGNMENT.fullmatch(word)
            or (before.startswith("--") and ":" not in word)
        )
        is_the_program = place < 2 and not before.startswith(("-", "echo", "printf"))
        is_obvious = len(word) < _SHORTEST_PASSWORD or _is_a_place_or_a_number(word.strip("\"'"))
        yield (
            word[:2] + REDACTED
            if is_glued
            else word
            if is_named or is_the_program or is_obvious
            else REDACTED
        )
        place = 0 if word in _BEFORE_A_PROGRAM or word.endswith(";") else place + 1


def _is_a_place_or_a_number(word: str) -> bool:
    return is_a_path(word) or bool(_URL.match(word) or re.fullmatch(r"([\w.-]+:)?[\d.,e+-]+", word))


def without_announced(items: Sequence[Any]) -> list[Any]:
    """Hide what follows a secret's flag or key, and the second of a pair such as `["Authorization", ...]`."""
    return [
        REDACTED if at and _announces(items[at - 1], item, len(items) == 2) else item
        for at, item in enumerate(items)
    ]


def _announces(name: Any, value: Any, is_pair: bool) -> bool:
    if not (isinstance(name, str) and isinstance(value, str) and re.fullmatch(r"[\w.-]+", name)):
        return False
    if _FLAG.fullmatch(name):
        return not value.startswith("--") and is_secret(name.lstrip("-"), value)
    if is_pair:
        return is_secret_name(name) and (" " in value or is_secret("key", value))
    is_a_key = name.isupper() or ("_" in name or "." in name)
    return (
        is_a_key
        and not is_a_path(name.replace(".key", ""))
        and not value.startswith("-")
        and is_secret_name(name)
    )


def only_known_words(command: Sequence[str], known: set[str]) -> list[str]:
    """Keep of a command only its flags, paths and numbers, and the words that are among `known`."""
    return [
        word
        if not at or word in known or _FLAG.fullmatch(word) or _is_a_place_or_a_number(word)
        else REDACTED
        for at, word in enumerate(command)
    ]


def is_a_template(text: str) -> bool:
    return "{{" in text or "{%" in text


def is_a_sentence(text: str, fewest_words: int = 3) -> bool:
    """Tell whether a text reads like an example of the data. Some scripts put no spaces between words."""
    words = sum(any(map(str.isalnum, word)) for word in text.split(maxsplit=100))
    is_prose = words >= fewest_words or sum(letter > "\u2e7f" for letter in text[:100]) >= 2 * fewest_words
    return is_prose and not re.search(r"\{[\w{%]|(^|\s)--?[A-Za-z]", text)


def names_examples(name: str) -> bool:
    """Tell whether a key, or a section that it lies in, says that it holds examples."""
    return bool(_OF_EXAMPLES.fullmatch(name))
