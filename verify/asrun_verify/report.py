"""Defines the report that `asrun.verify` returns."""

from typing import Literal

from asrun_verify.verdicts import Finding, Results


class Report(Results):
    """Holds the result of verifying one directory. It prints as `manifest verify` prints it."""

    def __str__(self) -> str:
        from asrun_verify.render.text import plain

        return plain(self)


def cannot_judge(path: str, reason: str, recorded: bool = False) -> Report:
    mode: Literal["recorded", "reconstructed"] = "recorded" if recorded else "reconstructed"
    return Report("error", mode, path, findings=[Finding("cannot-judge", "error", reason, path=path)])
