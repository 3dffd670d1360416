"""Takes known credentials and home paths out of any text, such as a message or a file's name."""

import os
import re
from functools import lru_cache

from asrun_verify.values.plain_words import is_plain
from asrun_verify.values.secret_names import is_secret_name
from asrun_verify.values.secrets import REDACTED, redact

_PATH_START = r"(?<![\w./-])|(?<=\w\.)|(?<=://)|(?<=:///)|(?<=://localhost)|(?<=\s-\w)|(?<=^-\w)"
_HOMES = r"/home/[^/\s,;:'\"]+|(?:/mnt/[a-z]|/?[A-Z]:)?/Users/[^/\s,;:'\"]+|/root|[A-Z]:\\+Users\\+[^\\]+"
_ON_A_HOST = re.compile(rf"(\b(?!http)[a-z+]{{3,12}}://[^/\s]+)(?:{_HOMES})(?![\w.-])")
_HOME = re.compile(rf"(?:{_PATH_START})(?:{_HOMES})(?![\w.-])")
_ESCAPED_HOME = re.compile(r"(?i:%2F)(?:home|Users)(?i:%2F)[\w.-]+")
_URL = re.compile(r"""(https?://[^/?#\s]*[/?#])([^\s"']+)""")
_SHORTEST_KNOWN = 12
_launched_in: list[str] = []


def publishable(text: str) -> str:
    """Return a text with credentials hidden, the working directory as `.`, and a home directory as `~`."""
    text = _URL.sub(_plain_part, redact(text)) if "://" in text else redact(text)
    if len(text) >= _SHORTEST_KNOWN:
        for secret in _in_the_environment(len(os.environ)):
            text = text.replace(secret, REDACTED)
    if "/" in text or "\\" in text or "%2" in text:
        for folder, short in ((_working_directory(), "."), (os.path.expanduser("~"), "~")):
            if len(folder) > 1 and folder in text:
                text = re.sub(rf"(?:{_PATH_START}){re.escape(folder)}(?![\w.-])", short, text)
        text = _ESCAPED_HOME.sub("~", _ON_A_HOST.sub(r"\1/~", _HOME.sub("~", text)))
    return text if text.isascii() else text.encode("utf-8", "replace").decode()


def _plain_part(url: re.Match[str]) -> str:
    """Keep only the host of an address that has a generated part: to know such an address is to be let in."""
    return url[0] if all(map(is_plain, re.split(r"[/?&=#]", url[2]))) else url[1] + REDACTED


@lru_cache(maxsize=1)
def _in_the_environment(_variables: int) -> list[str]:
    """List the credentials in the environment, which a script may copy under any name.

    The number of variables is the cache's key, so they are read again when one is added.
    """
    return [
        value
        for name, value in os.environ.items()
        if re.fullmatch(rf"[\w-][\w.+/=-]{{{_SHORTEST_KNOWN - 1},}}", value) and is_secret_name(name)
    ]


def keep_working_directory(folder: str) -> None:
    """Let `.` stand for this folder from now on, even if the process moves to another.

    All the processes of a command then spell one path in the same way.
    """
    _launched_in[:] = [folder]


def _working_directory() -> str:
    try:
        return _launched_in[0] if _launched_in else os.getcwd()
    except OSError:
        return ""
