"""Compiles a regular expression when it is first used.

A verification uses few of the patterns in the tables, and compiling them all would slow its start.
"""

import re
from functools import cached_property


class Pattern:
    """Matches texts as the compiled expression does."""

    def __init__(self, pattern: str, flags: int = 0) -> None:
        self.pattern, self._flags = pattern, flags

    @cached_property
    def _compiled(self) -> re.Pattern[str]:
        return re.compile(self.pattern, self._flags)

    def fullmatch(self, text: str) -> re.Match[str] | None:
        return self._compiled.fullmatch(text)

    def match(self, text: str) -> re.Match[str] | None:
        return self._compiled.match(text)

    def search(self, text: str) -> re.Match[str] | None:
        return self._compiled.search(text)

    def findall(self, text: str) -> list[str]:
        return self._compiled.findall(text)
