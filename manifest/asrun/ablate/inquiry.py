"""What `manifest ablate` and `manifest rehearse` share: the recorded run, the earlier results and the first
trial."""

import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path

from asrun.ablate import recorded
from asrun.ablate.containment.copies import datasets_cache
from asrun.ablate.dependence import dependence_of
from asrun.ablate.experiments import require_steps
from asrun.ablate.messages import Order, TrialResult
from asrun.ablate.running.hosts import Hosts, open_hosts
from asrun.recorder import environment, studies
from asrun.recorder.environment import Dependence
from asrun.recorder.identity import libraries
from asrun_schema.manifest import Field
from asrun_verify.values.wording import listed

_OF_THE_MACHINE = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/", "/run/")
_MOST_HASHED = 200
"""The files of a larger folder are known by their names, sizes and times."""


class Inquiry:
    """Knows whether a command has a recorded run, and what the results of its trials rest on."""

    def __init__(self, subject: studies.Subject, directory: Path | None, say: Callable[[str], None]) -> None:
        self._subject, self._say = subject, say
        self.recorded = recorded.find(subject.command, directory)
        """The sealed run of the command as it is now, if there is one."""
        self.in_other_environment: recorded.Recorded | None = None
        """A sealed run of the same code and keys, which gets no results since its environment was another."""
        self._hidden = self.recorded.outputs() if self.recorded else []
        self._output = directory or (self.recorded.directory if self.recorded else Path.cwd())

    def earlier(self) -> studies.Study | None:
        """Load the results that still hold."""
        study = studies.load(self._subject, self._hidden)
        if study and self._leave_if_another(study.fields, study.sources, study.dependence):
            return studies.load(self._subject)
        return study

    def keep(self, study: studies.Study) -> None:
        studies.keep(study, self._subject)

    def hosts(self) -> AbstractContextManager[Hosts]:
        return open_hosts([*dict.fromkeys([os.getcwd(), str(self._output.resolve()), datasets_cache()])])

    def first_run(self, hosts: Hosts, order: Order) -> TrialResult:
        """Run the unchanged command once, and set in the order which files its trials must not find.

        It finds the files as the recorded run did, if that is still of this code and config, and else as they
        are now.
        """
        order.hidden = self._hidden
        first = hosts.run_cold(order)
        if self._hidden and first.status:  # Something that it needs was made while the recorded run lasted.
            order.hidden = self._hidden = []
            first = hosts.run_cold(order)
        start = require_steps(first).start
        assert start
        keys = [key.field for key in start.keys]
        if self._leave_if_another(keys, _sources(first), self._dependence(first)) and order.hidden:
            return self.first_run(hosts, order)
        return first

    def study_of(self, first: TrialResult) -> studies.Study:
        """Begin a study, with no results yet, of what this unchanged run read."""
        assert first.start
        fields, sources = [key.field for key in first.start.keys], _sources(first)
        inputs = studies.stamps_of({*sources, *self._inputs(first)}, set(self._hidden))
        return studies.Study(
            libraries(), inputs, sources, fields, environment.snapshot(), self._dependence(first)
        )

    def _leave_if_another(self, keys: list[Field], sources: list[str], dependence: Dependence) -> bool:
        """Forget the recorded run if it was not of the command as it is now, say why, and tell whether so."""
        if self.recorded is None:
            return False
        if not self.recorded.is_of(keys, sources):
            cause = "had other code or keys"
        elif changed := self.recorded.other_variables(dependence):
            cause = f"is not known to have had this environment ({listed(changed)})"
            self.in_other_environment = self.recorded
        else:
            return False
        self._say(f"the run in {self.recorded.directory.name} {cause}, so it is left alone")
        self.recorded, self._hidden = None, []
        return True

    def _dependence(self, first: TrialResult) -> Dependence:
        read, command = [path for stop in first.stops for path in stop.read], self._subject.command
        return dependence_of(first, command, [*_sources(first), *read, *command])

    def _inputs(self, first: TrialResult) -> Iterator[str]:
        """Yield the files that the command read or names, and the caches that it had to write."""
        assert first.start
        texts = [key.value for key in first.start.keys if isinstance(key.value, str)]
        folders = [Path(text).resolve() for text in texts if text and os.path.isdir(text)]
        paths = [path for stop in first.stops for path in stop.read if os.path.isfile(path)]
        paths += [each.path for each in first.written if not each.is_late]
        paths += [os.path.abspath(each) for each in (*self._subject.command, *texts) if os.path.isfile(each)]
        for folder in folders:
            files = [str(path) for path in sorted(folder.iterdir()) if path.is_file()]
            paths += files if len(files) <= _MOST_HASHED else [os.path.join(folder, studies.EVERY_FILE)]
        own: tuple[str, ...] = (
            *_OF_THE_MACHINE,
            sys.prefix,
            os.path.join(tempfile.gettempdir(), "asrun-trials-"),
        )
        own += (f"{self._output.resolve()}/",) * (self._output != Path.cwd())
        return (path for path in paths if not path.startswith(own) and not path.endswith((".pyc", ".log")))


def _sources(result: TrialResult) -> list[str]:
    return sorted({path for stop in result.stops for path in stop.sources})
