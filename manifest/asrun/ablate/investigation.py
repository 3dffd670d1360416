"""Runs one `manifest ablate`: it chooses the keys, reports its progress, and stores the results."""

import math
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from asrun.ablate import other_scripts, recorded, reporting
from asrun.ablate.changes import changes_of
from asrun.ablate.containment.copies import datasets_cache
from asrun.ablate.dependence import dependence_of
from asrun.ablate.experiments import NO_PLACE, Bench, KeyPlan, is_open, require_steps
from asrun.ablate.messages import Key, Order, Start, TrialResult
from asrun.ablate.running.hosts import Hosts, open_hosts
from asrun.capture.command_line.words import literal
from asrun.recorder import environment, studies
from asrun.recorder.environment import Dependence
from asrun.recorder.identity import libraries
from asrun_schema.manifest import COMMAND_LINE, Field, Unpaired
from asrun_schema.probe_evidence.experiments import Experiment
from asrun_verify.errors import CannotJudge
from asrun_verify.judging.find_policy import find_policy
from asrun_verify.report import Report
from asrun_verify.topics.experiments.trials import acting, typed_experiments
from asrun_verify.values.plain_data import is_hidden
from asrun_verify.values.wording import counted, listed
from asrun_verify.verify import Options, verify

FIRST_STEPS = 5
_OF_THE_MACHINE = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/", "/run/")


@dataclass
class Investigation:
    """One call of `manifest ablate`, with its options."""

    command: list[str]
    directory: Path | None
    config: str | None
    keys: list[str]
    """The arguments of `--key`. Each is a name, or `name=value`."""
    steps: int | None
    jobs: int
    options: Options
    say: Callable[[str], None]

    def run(self) -> Report:
        self._policy = find_policy(self.options.policy, self.directory)
        self._recorded = recorded.find(self.command, self.directory)
        self._hidden = self._recorded.outputs() if self._recorded else []
        study = studies.load(self.command, self.config, self._hidden)
        if study and self._is_of_another_run(study.fields, study.sources, study.dependence):
            self._recorded, self._hidden = None, []
            study = studies.load(self.command, self.config)
        if study is None or not self._wanted(study.fields).keys() <= study.experiments.keys():
            study = self._experiment(study)
        elif self._wanted(study.fields):
            self.say("the code, config and inputs are as they were, so the earlier results stand")
        self._note_other_readers(study)
        results = [study.experiments[name] for name in self._wanted(study.fields)]
        if not results:
            self.say("every typed key has a check or a waiver already; name one with --key to try it")
        if self._recorded:
            return reporting.after_the_run(self._recorded.directory, results, self.options)
        return reporting.before_the_run(study.fields, results, self._policy)

    def _is_of_another_run(self, keys: list[Field], sources: list[str], dependence: Dependence) -> bool:
        """Tell whether the recorded run was not of the command as it is now, and if so say why."""
        if self._recorded is None:
            return False
        if not self._recorded.is_of(keys, sources):
            cause = "had other code or keys"
        elif changed := self._recorded.other_variables(dependence):
            cause = f"is not known to have had this environment ({listed(changed)})"
        else:
            return False
        self.say(f"the run in {self._recorded.directory.name} {cause}, so it is left alone")
        return True

    def _note_other_readers(self, study: studies.Study) -> None:
        """Look again for other scripts that read the keys which did nothing, since those may have changed."""
        of_configs = {field.name for field in study.fields if field.source.where != COMMAND_LINE}
        results = [each for each in study.experiments.values() if each["key"] in of_configs]
        idle = {each.key for each in typed_experiments(results) if not acting(each)}
        readers = other_scripts.readers_of(idle, study.sources)
        for each in results:
            each.pop("read_by", None)
            each.update({"read_by": readers[each["key"]]} if each["key"] in readers else {})
        studies.keep(study, self.command, self.config)

    def _wanted(self, fields: list[Field]) -> dict[str, tuple[str, list[Any]]]:
        """Return each key to try, with the values that were given for it, by a name for that experiment."""
        given: dict[str, list[Any]] = {}
        for argument in self.keys:
            name, equals, text = argument.partition("=")
            given.setdefault(_named(name, fields), []).extend([literal(text)] * bool(equals))
        given = given or {name: [] for name in self._unconfirmed(fields)}
        return {f"{name} {self.steps} {values!r}": (name, values) for name, values in given.items()}

    def _unconfirmed(self, fields: list[Field]) -> list[str]:
        if self._recorded is None:
            fields = [*map(self._policy.apply, fields)] if self._policy else fields
            return [field.name for field in fields if isinstance(field.pairing, Unpaired)]
        if not hasattr(self, "_gaps"):
            options = Options(strict=True, policy=self.options.policy, quick=True)
            self._gaps = reporting.open_keys(verify(self._recorded.directory, options))
        return [field.name for field in fields if field.name in self._gaps]

    def _experiment(self, study: studies.Study | None) -> studies.Study:
        """Run the experiments that the earlier study lacks, or all of them if its inputs have changed."""
        named = self.directory or (self._recorded.directory if self._recorded else Path.cwd())
        roots = dict.fromkeys([os.getcwd(), str(named.resolve()), datasets_cache()])
        with open_hosts(list(roots)) as hosts:
            self.say(f"running the unchanged command for {counted(self.steps or FIRST_STEPS, 'step')}")
            first, order = self._first_run(hosts)
            assert first.start
            fields, sources = [key.field for key in first.start.keys], _sources(first)
            inputs = studies.stamps_of({*sources, *self._inputs(first, named)}, set(self._hidden))
            kept = study.experiments if study and study.inputs == inputs else {}
            depends = self._dependence(first)
            study = studies.Study(libraries(), inputs, sources, fields, environment.snapshot(), depends, kept)
            wanted = {name: each for name, each in self._wanted(fields).items() if name not in kept}
            if wanted:
                bench = Bench(hosts, order, self.jobs)
                bench.settle(first)
                plans = {
                    name: _plan(first.start, *each, bench.baseline.steps) for name, each in wanted.items()
                }
                self._try(bench, list(plans.values()))
                kept |= {name: msgspec.to_builtins(plan.experiment) for name, plan in plans.items()}
        return study

    def _dependence(self, first: TrialResult) -> Dependence:
        read = [path for stop in first.stops for path in stop.read]
        return dependence_of(first, self.command, [*_sources(first), *read, *self.command])

    def _first_run(self, hosts: Hosts) -> tuple[TrialResult, Order]:
        """Run the unchanged command once.

        It finds the files as the recorded run did, if that is still of this code and config, and else as they
        are now.
        """
        order = Order(self.command, self.steps or FIRST_STEPS, self.config, hidden=self._hidden)
        first = hosts.run_cold(order)
        if self._hidden and first.status:  # Something that it needs was made while the recorded run lasted.
            order.hidden = self._hidden = []
            first = hosts.run_cold(order)
        start = require_steps(first).start
        assert start
        if self._is_of_another_run(
            [key.field for key in start.keys], _sources(first), self._dependence(first)
        ):
            self._recorded, self._hidden = None, []
            return self._first_run(hosts) if order.hidden else (first, order)
        return first, order

    def _inputs(self, first: TrialResult, output: Path) -> Iterator[str]:
        """Yield the files that the command read or names, and the caches that it had to write."""
        assert first.start
        texts = [key.value for key in first.start.keys if isinstance(key.value, str)]
        folders = [Path(text).resolve() for text in texts if text and os.path.isdir(text)]
        paths = [path for stop in first.stops for path in stop.read if os.path.isfile(path)]
        paths += [each.path for each in first.written if not each.is_late]
        paths += [
            os.path.abspath(argument) for argument in (*self.command, *texts) if os.path.isfile(argument)
        ]
        paths += [
            str(path) for folder in folders for path in sorted(folder.iterdir())[:200] if path.is_file()
        ]
        own: tuple[str, ...] = (
            *_OF_THE_MACHINE,
            sys.prefix,
            os.path.join(tempfile.gettempdir(), "asrun-trials-"),
        )
        own += (f"{output.resolve()}/",) * (output != Path.cwd())
        return (path for path in paths if not path.startswith(own) and not path.endswith((".pyc", ".log")))

    def _try(self, bench: Bench, plans: list[KeyPlan]) -> None:
        baseline, most = bench.baseline, sum(len(plan.changes) for plan in plans)
        each = baseline.seconds * (1 + baseline.is_noisy) / self.jobs
        cost = f"at most {counted(most, 'trial')}, or about {math.ceil(each * most):,} s"
        self.say(f"{counted(len(plans), 'key')} to try: {cost}")
        if baseline.is_noisy:
            self.say("unchanged runs differ among themselves, so a key must act beyond their spread")
        done: list[KeyPlan] = []

        def try_one(plan: KeyPlan) -> None:
            bench.first_steps(plan)
            done.append(plan)
            self.say(f"[{len(done)}/{len(plans)}] {reporting.progress(plan.experiment)}")

        bench.each(try_one, plans)
        if self.steps is None and not baseline.finished and (left := list(filter(is_open, plans))):
            alone = sum(plan.may_act_later for plan in left)
            self.say(f"{counted(len(left), 'key')} left, for about {counted(alone + 3, 'whole run')}")
            bench.lengthen()
            bench.to_the_end(left)
            for plan in left:
                self.say(reporting.progress(plan.experiment))
            self.say(f"that took {counted(bench.whole_runs, 'whole run')}, each until its first difference")


def _sources(result: TrialResult) -> list[str]:
    return sorted({path for stop in result.stops for path in stop.sources})


def _named(name: str, fields: list[Field]) -> str:
    """Find the one key that `--key` means. Raises `CannotJudge` if there is none, or several."""
    wanted = name.lstrip("-").replace("-", "_")
    names = {field.name.replace("-", "_"): field.name for field in fields}
    found = (
        [names[wanted]] if wanted in names else [own for n, own in names.items() if n.endswith(f".{wanted}")]
    )
    if len(found) != 1:
        known = listed(found or names.values(), 30) or "none"
        raise CannotJudge(
            f"--key {name} names no one key of the command line or a config; there are: {known}"
        )
    return found[0]


def _plan(start: Start, name: str, given: list[Any], steps: int) -> KeyPlan:
    key: Key = next(key for key in start.keys if key.name == name)
    changes, others = changes_of(key, start, given)
    experiment = Experiment(name, key.field.value, steps, [], None, others.is_choice, others.is_made_up)
    if is_hidden(key.field.value):
        experiment.untried, changes = "it is a credential", []
    elif not changes and others.values:
        experiment.untried = NO_PLACE
    elif not changes:
        experiment.untried = f"no other value is known; give one with --key {name}=VALUE"
    return KeyPlan(experiment, changes)
