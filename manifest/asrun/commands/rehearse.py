"""Defines `manifest rehearse`."""

from pathlib import Path
from typing import Any

from asrun.commands.trials import conduct, say, trial_command
from asrun.rehearse.rehearsal import Rehearsal
from asrun_verify.report import Report
from asrun_verify.verify import Options


@trial_command("rehearse")
def command(
    words: tuple[str, ...], directory: str | None, config: str | None, style: str, **options: Any
) -> None:
    """Run a few steps, and test that the computation is sound, whatever its settings are called.

    The trials change none of your files, and have no network.
    """

    def rehearse(folder: Path | None, path: str | None) -> Report:
        return Rehearsal([*words], folder, path, Options(**options), say).run()

    conduct(rehearse, words, directory, config, style, options["all"])
