"""Runs the trials: the unchanged ones, each key's few steps, and the whole runs that decide the rest."""

import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TypeVar

import msgspec

from asrun.ablate.changes import ValueChange, can_be_made, with_changes
from asrun.ablate.comparison import Baseline, agree, without_digests
from asrun.ablate.messages import Order, TrialResult
from asrun.ablate.running.hosts import Hosts
from asrun_schema.probe_evidence.experiments import Experiment, Reading, Trial
from asrun_verify.errors import CannotJudge
from asrun_verify.topics.experiments.key_acts import label_reason
from asrun_verify.topics.experiments.trials import FEWEST_FOR_A_SPREAD, acting, first_difference, ran

Given = TypeVar("Given")
Got = TypeVar("Got")
NO_PLACE = "asrun could not find where to change it"
_BY_CHANCE = "the training differs, but not in the same way twice, so that may be chance"


@dataclass
class KeyPlan:
    """One key's experiment, as far as it has got."""

    experiment: Experiment
    changes: list[list[ValueChange]]
    usable: list[tuple[ValueChange, Trial]] = field(default_factory=list)
    """The changes that ran and made no difference, each with its trial."""

    @property
    def may_act_later(self) -> bool:
        return any(trial.later or trial.read_later for _, trial in self.usable)


def require_steps(result: TrialResult) -> TrialResult:
    """Return an unchanged run if it trained, and raise `CannotJudge` if not."""
    if result.status:
        lines = result.output.strip().splitlines()
        ending = [line for line in lines if re.search(r"\w(Error|Exception): ", line)][:1] + lines[-1:]
        cause = result.error or f"it ended with status {result.status}: {' … '.join(dict.fromkeys(ending))}"
        raise CannotJudge(
            f"the unchanged command fails in a trial, which has no network and changes no file; {cause}"
        )
    if not (result.start and result.steps):
        raise CannotJudge("the command took no optimizer step that asrun could see")
    return result


class Bench:
    """Runs trials on the hosts, and compares each with the unchanged runs."""

    def __init__(self, hosts: Hosts, order: Order, jobs: int) -> None:
        self._hosts, self._unchanged, self._order, self._jobs = hosts, order, order, jobs
        self.whole_runs = 0

    def each(self, work: Callable[[Given], Got], items: Iterable[Given]) -> list[Got]:
        """Do the work for every item, as many at once as there are jobs."""
        pool = ThreadPoolExecutor(self._jobs)
        try:
            return list(pool.map(work, items))
        finally:  # After an interrupt, the trials end when their hosts are closed.
            pool.shutdown(wait=False, cancel_futures=True)

    def _repeat(self, count: int) -> list[TrialResult]:
        self.whole_runs += count * (self._unchanged.steps is None)
        return self.each(self._hosts.run, [self._unchanged] * count)

    def settle(self, first: TrialResult) -> None:
        """Find out how trials can be started, and how much unchanged ones differ."""
        assert first.start
        runs: list[TrialResult] = []
        if first.start.interpreter:
            self._hosts.warm_up(first.start)
            runs = self._repeat(2)
            if any(run.status or not run.steps for run in runs) or (
                agree(runs) and not agree([first, *runs])
            ):
                self._hosts.warm_up(None)
                runs = []
        self._order = self._unchanged = msgspec.structs.replace(self._unchanged, program=first.start.program)
        self._use(runs or [first, *self._repeat(1)], [first] * bool(runs))

    def lengthen(self) -> None:
        """Make the trials run to the end from now on."""
        self._unchanged = msgspec.structs.replace(self._unchanged, steps=None)
        self._use(self._repeat(2), [])

    def _use(self, runs: list[TrialResult], others: list[TrialResult]) -> None:
        """Make these runs the baseline, with more of them if they differ."""
        runs += self._repeat(FEWEST_FOR_A_SPREAD - len(runs)) if not agree(runs) else []
        self.baseline = Baseline([*map(require_steps, runs)], others)
        path = self._hosts.scratch / f"reference-{self._unchanged.steps}.json"
        path.write_bytes(msgspec.json.encode(self.baseline.reference()))
        seconds = 120 + 10 * max(run.seconds for run in runs + others)
        self._order = msgspec.structs.replace(self._unchanged, reference=str(path), seconds=seconds)

    def _try(self, changes: list[ValueChange]) -> Trial:
        """Run one trial. A difference that could be chance must come twice."""
        order, baseline = with_changes(self._order, changes), self.baseline
        result = self._hosts.run(order)
        trial = baseline.trial(changes, [result] * (1 + baseline.is_noisy))
        first = first_difference(trial.readings)
        if first and first.step > 1 and order.steps is not None and not baseline.is_noisy:
            return trial if self._comes_again(first, changes) else Trial(trial.value, failure=_BY_CHANCE)
        is_open = not trial.failure and not first
        repeats = trial.text == "differs" if is_open else baseline.is_noisy and not trial.failure
        self.whole_runs += (order.steps is None) * (1 + repeats)
        return baseline.trial(changes, [result, self._hosts.run(order)]) if repeats else trial

    def _comes_again(self, first: Reading, changes: list[ValueChange]) -> bool:
        """Run a trial again, and tell whether it first differs in the same way.

        A race between workers may spare the few steps of the unchanged runs. Any rank may stop a trial.
        """
        result = self._hosts.run(with_changes(self._order, changes))
        again = first_difference(self.baseline.trial(changes, [result]).readings)
        if again is None or again.step != first.step:
            return False
        return again == first or again.rank != first.rank

    def first_steps(self, plan: KeyPlan) -> None:
        """Try a key's other values for a few steps each, until one of them acts."""
        experiment = plan.experiment
        for ways in plan.changes:
            if acting(experiment) or (ways[0].is_early and not plan.may_act_later):
                break
            if not can_be_made(ways[0]):
                experiment.untried = NO_PLACE
                continue
            for change in ways:
                if not (trial := self._try([change])).refused:
                    break
            if not change.is_early or first_difference(trial.readings):
                experiment.trials.append(without_digests(trial))
                plan.usable += [] if trial.failure else [(change, trial)]

    def to_the_end(self, plans: list[KeyPlan]) -> None:
        """Try the keys in whole runs.

        A key that may act later gets a run to itself. The others, and all further values, share runs.
        """
        late = [plan for plan in plans if plan.may_act_later]
        idle = [plan for plan in plans if not plan.may_act_later]
        for plan in plans:
            plan.experiment.trials = [trial for trial in plan.experiment.trials if trial.failure]
            plan.experiment.steps = self.baseline.steps
        self.each(self._together, [[plan] for plan in late] + [idle] * bool(idle))
        while late := [plan for plan in late if plan.usable and not acting(plan.experiment)]:
            self._together(late)

    def _together(self, plans: list[KeyPlan]) -> None:
        """Change all these keys in one run, and halve the group for as long as that run differs."""
        changes = [plan.usable[0][0]._replace(needs_proof=False) for plan in plans]
        trial = self._try(changes)
        if len(plans) > 1 and (trial.failure or first_difference(trial.readings) or trial.text == "differs"):
            self._together(plans[: len(plans) // 2])
            self._together(plans[len(plans) // 2 :])
            return
        for plan in plans:
            change, short = plan.usable.pop(0)
            alone = trial if len(plans) == 1 else short
            plan.experiment.trials.append(
                msgspec.structs.replace(
                    without_digests(trial),
                    value=change.title,
                    text=alone.text,
                    only_announces=alone.only_announces,
                )
            )


def is_open(plan: KeyPlan) -> bool:
    """Tell whether a whole run could say more about a key."""
    experiment = plan.experiment
    is_a_label = label_reason(experiment) and not plan.may_act_later
    return bool(ran(experiment)) and not acting(experiment) and not is_a_label
