"""Runs one `manifest ablate`: it chooses the keys, reports its progress, and stores the results."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from asrun.ablate import other_scripts, reporting
from asrun.ablate.changes import changes_of
from asrun.ablate.experiments import NO_PLACE, Bench, KeyPlan, is_open
from asrun.ablate.inquiry import Inquiry
from asrun.ablate.messages import Key, Order, Start
from asrun.capture.command_line.words import literal
from asrun.recorder import studies
from asrun_schema.manifest import COMMAND_LINE, Field, Paired, Unpaired
from asrun_schema.probe_evidence.experiments import Experiment
from asrun_verify.errors import CannotJudge
from asrun_verify.judging.find_policy import find_policy
from asrun_verify.report import Report
from asrun_verify.topics.experiments.trials import acting, typed_results
from asrun_verify.values.plain_data import is_hidden
from asrun_verify.values.wording import counted, listed
from asrun_verify.verify import Options, verify

FIRST_STEPS = 5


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
        self._inquiry = Inquiry(
            studies.Subject(self.command, self.config, Experiment), self.directory, self.say
        )
        study = self._inquiry.earlier()
        if study is None or not self._wanted(study.fields).keys() <= study.experiments.keys():
            study = self._experiment(study)
        elif self._wanted(study.fields):
            self.say("the code, config and inputs are as they were, so the earlier results stand")
        self._note_other_readers(study)
        results = [study.experiments[name] for name in self._wanted(study.fields)]
        if not results:
            self.say("every typed key has a check or a waiver already; name one with --key to try it")
        if self._inquiry.recorded:
            return reporting.after_the_run(
                self._inquiry.recorded.directory, Experiment, results, self.options
            )
        return reporting.before_the_run(study.fields, results, self._policy)

    def _note_other_readers(self, study: studies.Study) -> None:
        """Look again for other scripts that read the keys which did nothing, since those may have changed."""
        of_configs = {field.name for field in study.fields if field.source.where != COMMAND_LINE}
        results = [each for each in study.experiments.values() if each["key"] in of_configs]
        idle = {each.key for each in typed_results(results, Experiment) if not acting(each)}
        readers = other_scripts.readers_of(idle, study.sources)
        for each in results:
            each.pop("read_by", None)
            each.update({"read_by": readers[each["key"]]} if each["key"] in readers else {})
        self._inquiry.keep(study)

    def _wanted(self, fields: list[Field]) -> dict[str, tuple[str, list[Any]]]:
        """Return each key to try, with the values that were given for it, by a name for that experiment."""
        given: dict[str, list[Any]] = {}
        for argument in self.keys:
            name, equals, text = argument.partition("=")
            given.setdefault(_named(name, fields), []).extend([literal(text)] * bool(equals))
        given = given or {name: [] for name in self._unconfirmed(fields)}
        return {f"{name} {self.steps} {values!r}": (name, values) for name, values in given.items()}

    def _unconfirmed(self, fields: list[Field]) -> list[str]:
        recorded, other = self._inquiry.recorded, self._inquiry.in_other_environment
        if recorded:
            return [field.name for field in fields if field.name in self._open_keys(recorded.directory)]
        fields = [*map(self._policy.apply, fields)] if self._policy else fields
        names = {field.name for field in fields if isinstance(field.pairing, Unpaired)}
        if other:
            # That run shows which pairs see nothing. For the own keys of a script it shows no more.
            paired = [field for field in fields if isinstance(field.pairing, Paired)]
            gaps = self._open_keys(other.directory)
            names |= {field.name for field in paired if field.name in gaps or not field.setting}
        return [field.name for field in fields if field.name in names]

    def _open_keys(self, directory: Path) -> set[str]:
        if not hasattr(self, "_gaps"):
            options = Options(strict=True, policy=self.options.policy, quick=True)
            self._gaps = reporting.open_keys(verify(directory, options))
        return self._gaps

    def _experiment(self, study: studies.Study | None) -> studies.Study:
        """Run the experiments that the earlier study lacks, or all of them if its inputs have changed."""
        with self._inquiry.hosts() as hosts:
            self.say(f"running the unchanged command for {counted(self.steps or FIRST_STEPS, 'step')}")
            order = Order(self.command, self.steps or FIRST_STEPS, self.config)
            first = self._inquiry.first_run(hosts, order)
            assert first.start
            earlier, study = study, self._inquiry.study_of(first)
            kept = study.experiments = (
                earlier.experiments if earlier and earlier.inputs == study.inputs else {}
            )
            wanted = {name: each for name, each in self._wanted(study.fields).items() if name not in kept}
            if wanted:
                bench = Bench(hosts, order, self.jobs)
                bench.settle(first)
                plans = {
                    name: _plan(first.start, *each, bench.baseline.steps) for name, each in wanted.items()
                }
                self._try(bench, list(plans.values()))
                kept |= {name: msgspec.to_builtins(plan.experiment) for name, plan in plans.items()}
        return study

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
